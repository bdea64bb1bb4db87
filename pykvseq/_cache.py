"""The cache on a llama_cpp.Llama."""

from __future__ import annotations

import atexit
import inspect
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from llama_cpp import Llama

from pykvseq._draft import TrieDraftModel
from pykvseq._errors import ArgumentError, LlamaError
from pykvseq._hooks import Hook, Method
from pykvseq._native import Level, PathLike, log, use_llama
from pykvseq._session import Session, Tokens, common_prefix

_NOTHING: Tokens = np.empty(0, np.int32)

_open: weakref.WeakSet[Cache] = weakref.WeakSet()


def attach(
    llm: Llama,
    directory: PathLike | None = None,
    level: Level = "high",
    max_size: int | str | None = None,
    *,
    namespace: str | None = None,
    reuse_edits: bool = False,
    deltas: bool = False,
    shared: PathLike | None = None,
    shared_timeout: float | None = None,
) -> Cache:
    """Make `llm` restore the prompts that it, or any other process, has seen before, and store new ones.

    This empties the context, and replaces any cache attached earlier. Saves are flushed by
    `Cache.close`, by `llm.close` and at exit. With a llama-cpp-python that kvseq was not built for, it
    logs a warning, and `llm` runs uncached.

    Args:
        directory: The cache's folder. Default: KVSEQ_DIR, or else the platform's cache folder.
        level: The fidelity to store at, and the worst to accept.
        max_size: Bytes, or text such as "20G". Default: KVSEQ_MAX_SIZE, or else a quarter of the disk's room.
        namespace: Entries are shared within one namespace only.
        reuse_edits: After a short edit to a stored prompt, reuse the KV that follows it. This is approximate.
        deltas: Code near-duplicate prompts against each other. This is smaller, and can break the level's promise.
        shared: A folder or an fsspec URL to restore from, behind the local store. Nothing is published to it.
        shared_timeout: The most seconds that one prompt may wait for it. Default: 10.

    Raises:
        ArgumentError: The level or the size makes no sense, or a `TrieDraftModel` lacks `logits_all`.
        ModelError: The model's file has gone, or the model keeps no state.
    """
    settings = {"directory": directory, "level": level, "max_size": max_size, "namespace": namespace}
    sharing = {"shared": shared, "shared_timeout": shared_timeout}
    switches = {"reuse_edits": bool(reuse_edits), "deltas": bool(deltas)}
    try:
        use_llama()  # first: another version's Llama may lack what is read below
        if isinstance(llm.draft_model, TrieDraftModel) and len(llm.scores) < len(llm.input_ids):
            raise ArgumentError("a Llama with a draft model must be made with logits_all=True")
        for cache in list(_open):
            if cache._llm() is llm:
                cache.close()
        llm.n_tokens = 0
        return Cache(llm, Session(llm, **settings, **sharing, **switches))
    except LlamaError as error:
        log.warning("kvseq: running without the cache: %s", error)
        return Cache(llm, None)


def _by_name(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to a method of Llama, however they were passed."""
    _self, *names = inspect.signature(getattr(Llama, method)).parameters
    return dict(zip(names, args, strict=False)) | kwargs


class Cache:
    """What `attach` returns. As a context manager, it closes on leaving.

    Attributes:
        restored_tokens: How many tokens of the last prompt came from the store.
    """

    def __init__(self, llm: Llama, session: Session | None) -> None:
        self.restored_tokens = 0
        self._llm = weakref.ref(llm)
        self._session = session
        # The leading tokens whose KV is known to be a function of them alone, because it was restored or
        # came through Llama.eval. Images, shifts and load_state all get KV into the context some other way.
        self._trusted = _NOTHING
        self._unsaved = False
        self._lacks_logits = False  # of restored tokens
        self._needs_logits = False
        self._generation = 0
        self._busy = threading.Lock()  # the garbage collector may finish a generator at any moment, on any thread
        self._n_exact: int | None = None  # set if the KV after that many tokens is approximate
        self._hooks: list[Hook] = []
        if session is None:
            return
        if isinstance(llm.draft_model, TrieDraftModel) and session.can_rewind:
            llm.draft_model._source = self._draft
        self._hooks = [
            Hook(llm, "generate", self._generate),
            Hook(llm, "eval", self._eval),
            Hook(llm, "_create_completion", self._complete),
            Hook(llm, "reset", self._distrust),
            Hook(llm, "load_state", self._distrust),
            Hook(llm._ctx, "kv_cache_seq_shift", self._distrust),
            Hook(llm._ctx, "kv_cache_clear", self._distrust),
        ]
        llm._stack.callback(self.close)  # runs before the context is freed
        _open.add(self)

    def flush(self) -> None:
        """Store what the context holds, and wait until all saves are on disk."""
        with self._busy:
            self._save()
            if self._session:
                self._session.flush()

    def close(self) -> None:
        """Flush, and leave the Llama as it was before `attach`. Closing twice does nothing."""
        with self._busy:
            self._save()
            if session := self._abandon():
                session.close()
            if self._n_exact is not None and (llm := self._llm()) is not None:
                llm.n_tokens, llm._requires_eval, self._n_exact = min(llm.n_tokens, self._n_exact), True, None

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _abandon(self) -> Session | None:
        for hook in self._hooks:
            hook.remove()
        _open.discard(self)
        session, self._session = self._session, None
        return session

    def _save(self) -> None:
        if (llm := self._llm()) is not None:
            self._recheck(llm)
        if self._session and self._unsaved:
            self._unsaved = False
            self._session.save(self._trusted)

    def _draft(self, tokens: Tokens, most: int) -> Tokens:
        with self._busy:
            return self._session.draft(tokens, most) if self._session else _NOTHING

    def _recheck(self, llm: Llama) -> None:
        self._trusted = self._trusted[: common_prefix(self._trusted, llm.input_ids[: llm.n_tokens])]

    def _distrust(self, _target: object, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        with self._busy:
            self._save()
            self._trusted = _NOTHING
            self._lacks_logits = False
        return original(*args, **kwargs)

    def _eval(self, llm: Llama, original: Method, /, tokens: Sequence[int]) -> None:
        with self._busy:
            self._recheck(llm)
            before, began = llm.n_tokens, time.perf_counter()
            try:
                original(tokens)
            finally:  # an interrupted prefill keeps its whole batches
                if len(self._trusted) == before < llm.n_tokens:
                    self._trusted = llm.input_ids[: llm.n_tokens].astype(np.int32)
                    self._unsaved = True
            if self._session:
                self._session.note_prefill(llm.n_tokens - before, time.perf_counter() - began)

    def _generate(
        self, llm: Llama, original: Method, /, tokens: Sequence[int], *args: Any, **kwargs: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        tokens = list(tokens)
        self._generation += 1
        generation = self._generation
        self.restored_tokens = 0
        may_restore, self._needs_logits = not self._needs_logits, False
        try:
            if tokens and _by_name("generate", (tokens, *args), kwargs).get("reset", True):
                self._prepare(llm, np.array(tokens, np.int32), may_restore)
            yield from original(tokens, *args, **kwargs)
        finally:
            if generation == self._generation and self._busy.acquire(blocking=False):
                try:
                    self._save()
                finally:
                    self._busy.release()

    def _prepare(self, llm: Llama, prompt: Tokens, may_restore: bool) -> None:
        """Leave in the context the longest prefix of `prompt` that can be had; Llama.generate finds it there."""
        with self._busy:
            self._save()  # an abandoned stream may still be open
            session = self._session
        n_held = common_prefix(llm.input_ids[: llm.n_tokens], prompt)
        n_foreign = n_held - len(self._trusted)
        if session is None or (n_foreign > 0 and (n_held == llm.n_tokens or 2 * n_foreign > len(prompt))):
            return  # the caller means to build on what they put there
        n_held = min(n_held, len(self._trusted), len(prompt) - 1)
        wanted = prompt if may_restore else prompt[: n_held + 1]
        with self._busy:
            self._trusted, llm.n_tokens = _NOTHING, 0  # true at least, should Ctrl-C land in the middle
            session.begin(wanted, n_held)
        while (n_held := self._advance(llm, session, wanted, n_held)) < len(wanted):
            llm.eval(wanted[llm.n_tokens : n_held].tolist())

    def _advance(self, llm: Llama, session: Session, prompt: Tokens, n_held: int) -> int:
        """Let the cache do what is due after `n_held` tokens, and return where it wants to be called again."""
        with self._busy:
            self._trusted, llm.n_tokens = _NOTHING, 0
            n_ready, n_exact, stop = session.advance(n_held)
            llm.input_ids[:n_ready] = self._trusted = prompt[:n_ready]
            llm.n_tokens, llm._requires_eval = n_ready, True
            self._n_exact = n_exact if n_exact < n_ready else None
            if n_ready > n_held:
                self.restored_tokens = self.restored_tokens + n_ready - n_held if self._n_exact else n_ready
                self._lacks_logits = True
                if llm._logits_all:
                    llm.scores[n_held:n_ready] = np.nan  # rather than some other prompt's
            return stop

    def _complete(self, llm: Llama, original: Method, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        # Echoing a prompt's logprobs takes the logits of all its tokens, which only a prefill gives.
        given = _by_name("_create_completion", args, kwargs)
        wants_all = bool(given.get("echo")) and given.get("logprobs") is not None
        if wants_all and self._lacks_logits:
            llm.reset()
        self._needs_logits = wants_all  # until the call to generate that follows
        yield from original(*args, **kwargs)


@atexit.register
def _close_all() -> None:
    for cache in list(_open):
        if not cache._busy.locked():  # a daemon thread may be in the middle of a prefill
            cache.close()


def _abandon_all() -> None:
    """In a forked child, the parent's saving thread does not exist, and waiting for it would never end."""
    for cache in list(_open):
        cache._busy = threading.Lock()
        cache._abandon()


os.register_at_fork(after_in_child=_abandon_all)
