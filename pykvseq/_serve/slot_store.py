"""The store, with slot files going in and coming out. One thread of its own makes all the calls to libkvseq."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pykvseq import _native
from pykvseq._engine import STATE_HEAD, EngineSession
from pykvseq._serve.slot_files import SlotFile
from pykvseq._tokens import NO_TOKENS, Tokens

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.02


class Loaded(NamedTuple):
    n_tokens: int  # in the file, or 0 if none was written
    checkpoints: list[int]  # where the cache would like them, in the rest of the prompt


class _FileEngine:
    """An Engine whose sequence is a slot file.

    Attributes:
        prompt: The tokens of which a restored file holds a prefix.
        target: Where a restored file goes.
    """

    def __init__(self, probe: Callable[[Tokens], SlotFile]) -> None:
        self._probe = probe
        self._template: SlotFile | None = None
        self._file: SlotFile | None = None
        self._memory_size = 0
        self._n_tokens = 0
        self.prompt = NO_TOKENS
        self.target = Path()

    def hold(self, file: SlotFile) -> None:
        self._file = file
        self._memory_size = file.memory_size()
        self._n_tokens = len(file.tokens)

    def evaluate(self, tokens: Tokens) -> int:
        self._template = self._probe(tokens)
        self.hold(self._template)
        return self._n_tokens

    def stand_for(self, n_tokens: int) -> None:
        """Stand for a slot whose state is not at hand. It counts as empty for all but a lookup."""
        self._file = None
        self._n_tokens = n_tokens

    def length(self) -> int:
        return self._n_tokens if self._file else 0

    def truncate(self, n_tokens: int) -> int:
        self._n_tokens = min(self._n_tokens, n_tokens)
        return self._n_tokens

    def state_size(self) -> int:
        return len(STATE_HEAD) + self._memory_size

    def read(self, state: memoryview) -> int:
        assert self._file
        state[: len(STATE_HEAD)] = STATE_HEAD
        return len(STATE_HEAD) + self._file.read_memory(state[len(STATE_HEAD) :])

    def write(self, state: memoryview, n_tokens: int) -> int:
        assert self._template
        self._template.write_alike(self.target, self.prompt[:n_tokens], state[len(STATE_HEAD) :])
        self._n_tokens = n_tokens
        return n_tokens


class SlotStore:
    """Call `open` first, and `close` last.

    Args:
        options: Keywords for `_native.options`, which name the store and the model.
        namespace: The namespace of requests that have no salt.
    """

    def __init__(self, options: dict[str, object], namespace: str) -> None:
        self._options = options
        self._namespace = namespace
        self._thread = ThreadPoolExecutor(max_workers=1)

    async def _in_thread(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def open(self, probe: Callable[[Tokens], Coroutine[Any, Any, SlotFile]]) -> None:
        """Open the cache. `probe` returns the server's slot file for exactly the tokens that it is given."""
        loop = asyncio.get_running_loop()
        self._engine = _FileEngine(lambda tokens: asyncio.run_coroutine_threadsafe(probe(tokens), loop).result())
        options = _native.options(**self._options, namespace=self._namespace)
        self._session = await self._in_thread(EngineSession, options, self._engine)

    @property
    def can_rewind(self) -> bool:
        return self._session.can_rewind

    @property
    def has_window(self) -> bool:
        return self._session.has_window

    def _begin(self, prompt: Tokens, n_held: int, salt: str) -> None:
        # Without --namespace, a salt is the namespace of that name, as in the patched server.
        namespace = json.dumps([self._namespace, salt]) if self._namespace and salt else self._namespace or salt
        request = _native.options(namespace=namespace, lora_scaled=self._options["lora_scaled"])
        self._session.begin(prompt, n_held, request)

    async def load(self, prompt: Tokens, n_held: int, salt: str, target: Path) -> Loaded:
        """Write a slot file of the prompt's longest stored prefix, if that is worth more than `n_held` tokens."""

        def load() -> Loaded:
            self._engine.stand_for(n_held)
            self._engine.prompt = prompt
            self._engine.target = target
            self._begin(prompt, n_held, salt)
            step = self._session.advance(n_held)
            loaded = Loaded(step.n_ready if step.n_ready > n_held else 0, [])
            while not self.can_rewind and step.stop < len(prompt):
                loaded.checkpoints.append(step.stop)
                step = self._session.advance(step.stop)
            return loaded

        return await self._in_thread(load)

    async def save(self, file: SlotFile, n_tokens: int, n_prompt: int, salt: str) -> None:
        """Store a file's first `n_tokens`, of which `n_prompt` were the prompt, and wait until they are on disk."""

        def save() -> None:
            self._begin(file.tokens[:n_prompt], 0, salt)
            self._engine.hold(file)
            self._session.save(file.tokens[:n_tokens])

        await self._in_thread(save)
        while await self._in_thread(self._session.is_saving):
            await asyncio.sleep(_POLL_SECONDS)

    def note_prefill(self, n_tokens: int, seconds: float) -> None:
        self._thread.submit(self._session.note_prefill, n_tokens, seconds)

    def set_idle(self, is_idle: bool) -> None:
        self._session.set_idle(is_idle)

    async def size(self) -> int:
        return await asyncio.to_thread(self._session.store_size)

    async def close(self, seconds: float) -> None:
        """Give up on what cannot be written within `seconds`."""
        await self._in_thread(self._session.flush, seconds)
        await self._in_thread(self._session.close)
