"""The store, with slot files going in and coming out. One thread of its own makes all the calls to libkvseq.

libkvseq knows each slot as a sequence, and so remembers which of its KV is approximate. One more is for the spool.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pykvseq import _native
from pykvseq._engine import EngineSession
from pykvseq._errors import KvseqError
from pykvseq._native import Report
from pykvseq._serve.completion import Completion
from pykvseq._serve.file_engine import FileEngine
from pykvseq._serve.media import Medium
from pykvseq._serve.slot import ALL
from pykvseq._serve.slot_files import SlotFile
from pykvseq._serve.support import say_once
from pykvseq._session import Step
from pykvseq._tokens import Tokens

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.02
_SPOOL_SEQUENCE = 0


@dataclass
class Loaded:
    """What the cache has done for a prompt so far.

    Attributes:
        n_tokens: How many tokens the file has, or 0 if none was written.
        n_exact: How many of those have exact KV.
        is_stale: Whether the slot's approximate KV must not be used any more.
        next_span: Where the cache has approximate KV to go on with, once the slot holds all that is before it.
        checkpoints: Where it would like them, in the rest of the prompt.
    """

    n_tokens: int = 0
    n_exact: int = 0
    is_stale: bool = False
    next_span: int | None = None
    checkpoints: list[int] = field(default_factory=list)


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
        self._engine = FileEngine(lambda tokens: asyncio.run_coroutine_threadsafe(probe(tokens), loop).result())
        options = _native.options(**self._options, namespace=self._namespace)
        self._session = await self._in_thread(EngineSession, options, self._engine)

    async def set_projector(self, path: Path, settings: str) -> None:
        await self._in_thread(self._session.set_projector, str(path), settings)

    @property
    def can_rewind(self) -> bool:
        return self._session.can_rewind

    @property
    def has_window(self) -> bool:
        return self._session.has_window

    # ---- On the store's thread ----

    def _select(self, slot_id: int | None) -> None:
        self._session.sequence_id = _SPOOL_SEQUENCE if slot_id is None else _SPOOL_SEQUENCE + 1 + slot_id

    def _request_options(self, salt: str, *, reuse_edits: bool = False) -> Any:
        # Without --namespace, a salt is the namespace of that name, as in the patched server.
        namespace = json.dumps([self._namespace, salt]) if self._namespace and salt else self._namespace or salt
        return _native.options(namespace=namespace, lora_scaled=self._options["lora_scaled"], reuse_edits=reuse_edits)

    def _start(self, tokens: Tokens, media: list[Medium], target: Path = Path()) -> Tokens:
        """Give the engine a prompt, and return the cache's tokens for it. They end before media that it cannot take."""
        named = tokens.copy()
        positions = np.arange(len(tokens), dtype=np.int32)
        for medium in media:
            try:
                named[medium.start : medium.end] = self._add_medium(medium, positions)
            except KvseqError as error:
                say_once(f"not cached: {error}")
                named = named[: medium.start]
                break
        self._engine.start(tokens, media, positions, target)
        return named

    def _add_medium(self, medium: Medium, positions: Tokens) -> Tokens:
        """Under M-RoPE, this also gives the medium's tokens one position, and moves those after it up."""
        grid = medium.grid()
        if grid is None:
            return self._session.add_medium(medium.name.encode(), medium.n_tokens, medium.n_tokens, None)
        first = positions[medium.start]
        rows, columns = np.divmod(np.arange(medium.n_tokens, dtype=np.int32), grid[0])
        cells = first + np.stack([np.zeros_like(rows), columns, rows], axis=1)
        tokens = self._session.add_medium(medium.name.encode(), medium.n_tokens, max(grid), cells)
        positions[medium.start : medium.end] = first
        positions[medium.end :] -= medium.n_tokens - max(grid)
        return tokens

    def _result_of(self, step: Step, n_held: int, n_prompt: int) -> Loaded:
        n_tokens = step.n_ready if step.n_ready == self._engine.n_written else 0
        loaded = Loaded(n_tokens, step.n_exact, is_stale=step.n_ready < n_held)
        if self.can_rewind:
            loaded.next_span = step.stop if step.stop < n_prompt else None
        while not self.can_rewind and step.stop < n_prompt:
            loaded.checkpoints.append(step.stop)
            self._engine.stand_for(step.stop)
            step = self._session.advance(step.stop)
        return loaded

    # ---- A request ----

    async def retokenize(self, request: Completion) -> Tokens:
        """Return tokens that have the prompt's text, and that match as much as possible of what is stored."""
        options = self._request_options(request.scope.salt)
        return await self._in_thread(self._session.retokenize, request.tokens, options)

    async def load(self, slot_id: int, request: Completion, n_held: int, n_exact: int, target: Path) -> Loaded:
        """Write a slot file of the prompt's longest stored prefix, if that is worth more than `n_held` tokens.

        The slot's KV is approximate after `n_exact` tokens. Call `end` before the slot's next load.
        """

        def load() -> Loaded:
            self._select(slot_id)
            prompt = self._start(request.tokens, request.media, target)
            n_usable = min(n_held, len(prompt))
            self._engine.stand_for(n_usable)
            self._session.note_exact(n_exact)
            options = self._request_options(request.scope.salt, reuse_edits=request.reuse_edits)
            self._session.begin(prompt, n_usable, options)
            return self._result_of(self._session.advance(n_usable), n_usable, len(prompt))

        return await self._in_thread(load)

    async def splice(self, slot_id: int, request: Completion, file: SlotFile, target: Path) -> Loaded:
        """Write a slot file that has the slot's own, which ends at the `next_span`, and then that span."""

        def splice() -> Loaded:
            self._select(slot_id)
            self._start(request.tokens, [], target)
            self._engine.hold(file)
            return self._result_of(self._session.advance(len(file.tokens)), len(file.tokens), len(request.tokens))

        return await self._in_thread(splice)

    def end(self, slot_id: int, then: Callable[[Report], Report | None], on_logged: Callable[[Report], None]) -> None:
        """End the slot's request, without waiting. `then` gets the cache's record of it, and returns one to log."""

        def end() -> None:
            self._select(slot_id)
            try:
                if record := then(self._session.end()):
                    on_logged(self._session.log_request(record))
            except KvseqError as error:
                say_once(f"a request was not logged: {error}")

        self._thread.submit(end)

    def discard_request(self, slot_id: int) -> None:
        """End the slot's request, without waiting, and leave it out of the log."""
        self.end(slot_id, lambda _: None, lambda _: None)

    async def catch_up(self) -> None:
        """Wait for the calls that were made without waiting."""
        await self._in_thread(lambda: None)

    # ---- Saving ----

    async def save(self, file: SlotFile, n_tokens: int, n_prompt: int, salt: str) -> None:
        """Store a file's first `n_tokens`, of which `n_prompt` were the prompt, and wait until they are on disk."""

        def save() -> None:
            self._select(None)
            tokens = self._start(file.tokens, file.media or [])
            self._session.note_exact(ALL)
            self._session.begin(tokens[:n_prompt], 0, self._request_options(salt))
            self._session.end()  # This was no request.
            self._engine.hold(file)
            self._session.save(tokens[:n_tokens])

        await self._in_thread(save)
        while await self._in_thread(self._session.is_saving):
            await asyncio.sleep(_POLL_SECONDS)

    async def save_approximate(self, slot_id: int, file: SlotFile, n_tokens: int) -> None:
        """Start to store the first `n_tokens` of a slot that has approximate KV from its last load or splice."""

        def save() -> None:
            self._select(slot_id)
            self._start(file.tokens, [])
            self._engine.hold(file)
            self._session.save(file.tokens[:n_tokens])

        await self._in_thread(save)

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
