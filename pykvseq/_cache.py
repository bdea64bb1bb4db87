"""Attach the cache to a llama_cpp.Llama, by wrapping the methods that change its context.

`Llama.generate` already skips the tokens that its context holds. So the cache's work is to put the longest stored
prefix of a prompt into the context just before that, and to save the context's new tokens afterwards.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from llama_cpp import Llama

from pykvseq._chat_handlers import ChatHandlers, ChatPrompt, MediumChunk
from pykvseq._draft import TrieDraftModel
from pykvseq._errors import ArgumentError, LlamaError
from pykvseq._hooks import Hook, Method
from pykvseq._llama_session import open_session, request_options, require_supported
from pykvseq._media import Medium, with_media, without_media
from pykvseq._native import Level, PathLike, ffi, log
from pykvseq._requests import Requests
from pykvseq._session import Session
from pykvseq._tokens import NO_TOKENS, Tokens, common_prefix_length

_open_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def attach(
    llm: Llama,
    directory: PathLike | None = None,
    level: Level = "high",
    max_size: int | str | None = None,
    *,
    hot_size: int | str | None = None,
    auto_calibrate: bool | Literal["all"] | None = None,
    namespace: str | None = None,
    reuse_edits: bool = False,
    deltas: bool = False,
    shared: PathLike | None = None,
    shared_timeout: float | None = None,
) -> Cache:
    """Make `llm` restore the prompts that it, or any other process, has seen before, and store new ones.

    Attaching empties the context, and replaces any cache that was attached earlier. Saves are flushed by
    `Cache.flush`, `Cache.close` and `llm.close`, and at exit. If llama-cpp-python is older than 0.3.16, or saves
    a state that kvseq cannot read, this logs a warning, and `llm` runs without a cache.

    Args:
        llm: The model whose context is cached.
        directory: The cache's folder. Default: KVSEQ_DIR, or else the platform's cache folder.
        level: The fidelity to store at, which is also the lowest to restore.
        max_size: The store's size cap, in bytes or as text such as "20G". Default: KVSEQ_MAX_SIZE, or else a
            quarter of the space available on the disk, up to 20 GiB.
        hot_size: How much of that new KV may take before it is compressed; 0 compresses it at once. Default:
            KVSEQ_HOT_SIZE, or else a quarter of the cap.
        auto_calibrate: Whether to fit a profile on that KV while `llm` is idle. "all" fits on prompts that have a
            namespace too. Default: KVSEQ_AUTO_CALIBRATE, or else True.
        namespace: A name that keeps users apart. Entries are shared within one namespace only.
        reuse_edits: Reuse the stored KV of text that has moved, or that follows an edit. That KV is approximate.
        deltas: Code near-duplicate prompts against each other. They get smaller, and can exceed the level's KL.
        shared: A folder or an fsspec URL to restore from when the local store misses. Nothing is published to it.
        shared_timeout: The longest time that one prompt waits for the shared store, in seconds. Default: 10.

    Raises:
        ArgumentError: The level or the size is not valid, `llm` is closed, or `llm` has a `TrieDraftModel`
            and was made without `logits_all`.
        ModelError: The model's file is no longer there, or the model keeps no state that can be cached.
    """
    try:
        require_supported(llm)
        keeps_all_logits = len(llm.scores) >= len(llm.input_ids)
        if isinstance(llm.draft_model, TrieDraftModel) and not keeps_all_logits:
            raise ArgumentError("a Llama with a draft model must be made with logits_all=True")
        for cache in list(_open_caches):
            if cache._llm() is llm:
                cache.close()

        llm.n_tokens = 0
        session = open_session(
            llm,
            directory=directory,
            level=level,
            max_size=max_size,
            hot_size=hot_size,
            auto_calibrate=auto_calibrate,
            namespace=namespace,
            shared=shared,
            shared_timeout=shared_timeout,
            reuse_edits=bool(reuse_edits),
            deltas=bool(deltas),
        )
        return Cache(llm, session, namespace, reuse_edits)
    except LlamaError as error:
        log.warning("kvseq: running without the cache: %s", error)
        return Cache(llm, None, namespace, reuse_edits)


class Cache:
    """The cache on one Llama, as `attach` returns it. As a context manager, it closes when the block ends.

    Attributes:
        restored_tokens: How many tokens of the last prompt came from the store. A restore replaces the whole
            context, so this includes the tokens that the context held already.
    """

    def __init__(
        self, llm: Llama, session: Session | None, namespace: str | None = None, reuse_edits: bool = False
    ) -> None:
        self.restored_tokens = 0
        self._namespace = namespace
        self._reuse_edits = bool(reuse_edits)
        self._request_options: object = ffi.NULL  # those that it was attached with, until either of the two is set
        self._requests = Requests()
        self._llm = weakref.ref(llm)
        # None once the cache is closed, or if the Llama runs without a cache.
        self._session = session
        # Guards the session and the fields below. Even a single-threaded program needs it, since the garbage
        # collector may finish an abandoned generator at any moment, on any thread.
        self._lock = threading.Lock()

        # The context's leading tokens whose KV is known to depend on those tokens alone, because it was restored
        # or came through Llama.eval or a chat handler. Only these may be saved. Shifts, load_state and the caller's
        # own images put KV into the context by other routes.
        self._cacheable = NO_TOKENS
        self._media: list[Medium] = []  # those among the cacheable tokens, which a chat handler's prefill put there
        self._handler_has_prefilled = False  # until the handler's call to Llama.generate
        self._has_unsaved_tokens = False
        # If some KV is approximate, the number of tokens before it. Otherwise None.
        self._n_exact: int | None = None

        # Restored tokens have KV and no logits, so a completion that echoes the prompt's logprobs must prefill.
        self._holds_restored_tokens = False
        self._next_prompt_needs_logits = False
        self._is_in_chat = False  # a chat handler passes on as tokens what came as text
        # Counts calls to Llama.generate, so that a generator can tell whether a later one has taken over the context.
        self._n_generations = 0

        self._hooks: list[Hook] = []
        if session is not None:
            self._install(llm, session)

    @property
    def last_request(self) -> dict[str, Any] | None:
        """The record of the last prompt whose generation has ended, with the fields of `kvseq cache log`."""
        return self._requests.last

    @property
    def counters(self) -> dict[str, float]:
        """The sums of those records since `attach`, under the names that `Store.stats` gives them."""
        return dict(self._requests.counters)

    @property
    def namespace(self) -> str | None:
        """As in `attach`. Setting another one between prompts empties the context."""
        return self._namespace

    @namespace.setter
    def namespace(self, name: str | None) -> None:
        llm = self._llm()
        if llm is None or (name or None) == (self._namespace or None):
            return
        self._request_options = request_options(llm, name, self._reuse_edits)
        self._namespace = name
        llm.reset()
        with self._lock:
            if self._session:
                self._save()
                self._session.begin(NO_TOKENS, 0, self._request_options)

    @property
    def reuse_edits(self) -> bool:
        """As in `attach`. It may be set between prompts."""
        return self._reuse_edits

    @reuse_edits.setter
    def reuse_edits(self, is_accepted: bool) -> None:
        llm = self._llm()
        if llm is None or bool(is_accepted) == self._reuse_edits:
            return
        self._request_options = request_options(llm, self._namespace, is_accepted)
        self._reuse_edits = bool(is_accepted)
        if not is_accepted:
            with self._lock:
                self._save()
                self._drop_approximate_tokens()

    def store_size(self) -> int:
        """Return the store's size on disk, in bytes, or 0 once the cache is closed. Any thread may call this."""
        session = self._session
        return session.store_size() if session else 0

    def flush(self) -> None:
        """Store what the context holds, and wait until all saves are on disk."""
        with self._lock:
            self._save()
            if self._session:
                self._session.flush()

    def close(self) -> None:
        """Flush, and leave the Llama as it was before `attach`. Closing twice does nothing."""
        with self._lock:
            self._save()
            session = self._uninstall()
            if session:
                session.close()
            self._drop_approximate_tokens()

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # ---- Attaching and detaching ----

    def _install(self, llm: Llama, session: Session) -> None:
        if isinstance(llm.draft_model, TrieDraftModel) and session.can_rewind:
            llm.draft_model._propose = self._propose_draft_tokens
        self._hooks = [
            Hook(llm, "generate", self._on_generate),
            Hook(llm, "eval", self._on_eval),
            Hook(llm, "_create_completion", self._on_create_completion),
            Hook(llm, "create_chat_completion", functools.partial(self._on_chat, ChatHandlers(session))),
            Hook(llm, "reset", self._on_context_change),
            Hook(llm, "load_state", self._on_context_change),
            Hook(llm._ctx, "kv_cache_seq_shift", self._on_context_change),
            Hook(llm._ctx, "kv_cache_clear", self._on_context_change),
        ]
        # Llama.close unwinds this stack, so the cache closes before the context is freed.
        llm._stack.callback(self.close)
        _open_caches.add(self)
        session.set_idle(True)

    def _uninstall(self) -> Session | None:
        """Remove the hooks, and return the session without closing it."""
        for hook in self._hooks:
            hook.remove()
        _open_caches.discard(self)
        session = self._session
        self._session = None
        return session

    def _drop_approximate_tokens(self) -> None:
        """Keep a Llama that goes on without `reuse_edits` from building on approximate KV."""
        llm = self._llm()
        if llm is None or self._n_exact is None:
            return
        llm.n_tokens = min(llm.n_tokens, self._n_exact)
        llm._requires_eval = True
        self._n_exact = None

    # ---- Hooks: each runs in place of one of Llama's methods, which it receives as `original` ----

    def _on_generate(
        self, llm: Llama, original: Method, /, tokens: Sequence[int], *args: Any, **kwargs: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        """Restore what is stored of the prompt, generate, and save when the generator ends or is abandoned."""
        tokens = list(tokens)
        self._n_generations += 1
        generation = self._n_generations
        is_prefilled = self._handler_has_prefilled and np.array_equal(tokens, llm.input_ids[: llm.n_tokens])
        self._handler_has_prefilled = False
        if not is_prefilled:
            self.restored_tokens = 0
        may_restore = not self._next_prompt_needs_logits
        self._next_prompt_needs_logits = False
        try:
            # With reset=False, `tokens` continue the context, and are not a prompt that could be looked up.
            starts_a_prompt = _named_arguments("generate", (tokens, *args), kwargs).get("reset", True)
            if tokens and starts_a_prompt and not is_prefilled:
                self._prepare_context(llm, np.array(tokens, np.int32), may_restore=may_restore)
            yield from original(tokens, *args, **kwargs)
        finally:
            if generation == self._n_generations:
                self._save_unless_locked()

    def _on_eval(self, llm: Llama, original: Method, /, tokens: Sequence[int]) -> None:
        """Evaluate the tokens in the batches that Llama.eval would, so that a long prefill is saved as it goes."""
        seconds = 0.0
        with self._lock, self._busy():
            for start in range(0, max(len(tokens), 1), llm.n_batch):
                self._trim_cacheable(llm)
                if self._session:
                    self._requests.save_progress(self._session, with_media(self._cacheable, self._media))
                continues_cacheable = len(self._cacheable) == llm.n_tokens
                start_time = time.perf_counter()
                original(tokens[start : start + llm.n_batch])
                seconds += time.perf_counter() - start_time
                if continues_cacheable and llm.n_tokens > len(self._cacheable):
                    self._cacheable = llm.input_ids[: llm.n_tokens].astype(np.int32)
                    self._has_unsaved_tokens = True
            if self._session:
                self._session.note_prefill(len(tokens), seconds)

    def _on_create_completion(self, llm: Llama, original: Method, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Note now whether the prompt came as text, since a stream starts only after its chat handler has returned."""
        arguments = _named_arguments("_create_completion", args, kwargs)
        is_text = self._is_in_chat or isinstance(arguments["prompt"], str)
        return self._complete(llm, original, arguments, is_text=is_text and not self._handler_has_prefilled)

    def _complete(self, llm: Llama, original: Method, arguments: dict[str, Any], *, is_text: bool) -> Iterator[Any]:
        # A completion that echoes its prompt's logprobs must prefill that prompt, to get every token's logits.
        needs_all_logits = bool(arguments.get("echo")) and arguments.get("logprobs") is not None
        if needs_all_logits and self._holds_restored_tokens:
            llm.reset()
        self._next_prompt_needs_logits = needs_all_logits
        if is_text and not arguments.get("echo") and arguments.get("suffix") is None:
            arguments["prompt"] = self._as_stored(llm, arguments["prompt"])
        yield from original(**arguments)

    def _on_chat(self, handlers: ChatHandlers, llm: Llama, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Take over the prefill, if the chat handler is one that would evaluate the prompt by itself."""
        prefill = functools.partial(self._prefill_for_handler, llm, handlers.session)
        self._is_in_chat = True
        try:
            with handlers.intercepting(llm, prefill, self._request_options):
                return original(*args, **kwargs)
        finally:
            self._is_in_chat = False

    def _on_context_change(self, _target: object, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Save before the context is cleared, shifted or replaced. Nothing that it holds afterwards is cacheable."""
        with self._lock:
            if self._has_unsaved_tokens:  # Llama.generate also clears an empty context, when a request has just begun.
                self._save()
            self._cacheable = NO_TOKENS
            self._holds_restored_tokens = False
            self._media = []
        return original(*args, **kwargs)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Pause the session's idle work for the block, and so for a few seconds after it. The caller holds the lock."""
        session = self._session
        if session:
            session.set_idle(False)
        try:
            yield
        finally:
            if session:
                session.set_idle(True)

    def _propose_draft_tokens(self, tokens: Tokens, max_tokens: int) -> Tokens:
        with self._lock:
            if self._session is None:
                return NO_TOKENS
            return self._session.draft(tokens, max_tokens)

    # ---- Restoring ----

    def _as_stored(self, llm: Llama, prompt: str | list[int]) -> str | list[int]:
        """Return the prompt, or else other tokens with its text, if more of those are stored."""
        tokens = llm.tokenize(prompt.encode(), special=True) if isinstance(prompt, str) else list(prompt)
        with self._lock:
            self._save()
            if self._session is None or not tokens:
                return prompt
            stored: list[int] = self._session.retokenize(np.array(tokens, np.int32), self._request_options).tolist()
        return stored if stored != tokens and len(stored) < llm.n_ctx() else prompt

    def _prepare_context(self, llm: Llama, prompt: Tokens, *, may_restore: bool) -> None:
        """Leave the longest available prefix of `prompt` in the context, where Llama.generate will find it."""
        with self._lock:
            self._save()  # An abandoned stream may not have been finished, and so not saved, yet.
            session = self._session
        if session is None:
            return
        n_held = common_prefix_length(llm.input_ids[: llm.n_tokens], prompt)
        if self._builds_on_callers_kv(llm, prompt, n_held):
            self._requests.start(prompt, min(n_held, len(prompt) - 1))
            return

        # The last token is always evaluated again, since sampling needs its logits.
        n_held = min(n_held, self._n_cacheable_text(), len(prompt) - 1)
        self._requests.start(prompt, n_held)
        if not may_restore:
            prompt = prompt[: n_held + 1]  # The session finds nothing to restore in a prompt that ends here.
        with self._lock:
            self._forget_context(llm)
            session.begin(prompt, n_held, self._request_options)

        # The session stops the prefill wherever it needs to take a checkpoint, or to reuse a span.
        stop = self._advance(llm, session, prompt, n_held)
        while stop < len(prompt):
            llm.eval(prompt[llm.n_tokens : stop].tolist())
            stop = self._advance(llm, session, prompt, stop)

    def _prefill_for_handler(self, llm: Llama, session: Session, prompt: ChatPrompt) -> None:
        """Bring the empty context to the end of a multimodal chat handler's prompt."""
        self.restored_tokens = 0
        with self._lock:
            self._save()
            self._requests.start(prompt.tokens, 0)
            session.begin(prompt.tokens, 0, self._request_options)
        stop = 0
        while stop < len(prompt.tokens):
            stop = self._advance(llm, session, prompt.tokens, stop, prompt.media)
            for chunk in prompt.between(len(with_media(self._cacheable, self._media)), stop):
                if isinstance(chunk, MediumChunk):
                    self._evaluate_medium(llm, chunk)
                else:
                    llm.eval(chunk.tolist())
        self._handler_has_prefilled = True

    def _evaluate_medium(self, llm: Llama, chunk: MediumChunk) -> None:
        with self._lock, self._busy():
            chunk.evaluate()
            self._media.append(chunk.medium)
            self._cacheable = llm.input_ids[: llm.n_tokens].astype(np.int32)
            self._has_unsaved_tokens = True

    def _n_cacheable_text(self) -> int:
        """Return how many cacheable tokens come before any medium, whose ids a prompt can match only by chance."""
        return self._media[0].position if self._media else len(self._cacheable)

    def _builds_on_callers_kv(self, llm: Llama, prompt: Tokens, n_held: int) -> bool:
        """Return whether the prompt is meant to use KV that the caller put there, as with an image or `load_state`.

        A few tokens can match such KV by chance. The match counts as intended if the prompt continues the whole
        context, or if that KV covers more than half of the prompt.
        """
        n_uncacheable = n_held - self._n_cacheable_text()
        if n_uncacheable <= 0:
            return False
        return n_held == llm.n_tokens or 2 * n_uncacheable > len(prompt)

    def _advance(self, llm: Llama, session: Session, prompt: Tokens, n_held: int, media: Sequence[Medium] = ()) -> int:
        """Let the session do what is due after `n_held` tokens, and return the position where it is next needed."""
        with self._lock, self._busy():
            self._forget_context(llm)
            step = session.advance(n_held)

            self._cacheable, self._media = without_media(prompt[: step.n_ready], media)
            llm.n_tokens = len(self._cacheable)
            llm.input_ids[: llm.n_tokens] = self._cacheable
            llm._requires_eval = True
            self._n_exact = step.n_exact if step.n_exact < step.n_ready else None
            if step.n_ready > n_held:
                self._note_restored(llm, start=n_held, end=step.n_ready)
            return step.stop

    def _note_restored(self, llm: Llama, *, start: int, end: int) -> None:
        if self._n_exact:
            self.restored_tokens += end - start  # The tokens just before a span were evaluated, and not restored.
        else:
            self.restored_tokens = end  # Unpatched llama.cpp replaces the whole sequence, held tokens too.
        self._holds_restored_tokens = True
        if llm._logits_all:
            llm.scores[start:end] = np.nan  # These rows would otherwise hold an earlier prompt's logits.

    def _forget_context(self, llm: Llama) -> None:
        """Record the context as empty before the session changes it, which stays safe if Ctrl-C interrupts that."""
        self._cacheable = NO_TOKENS
        self._media = []
        llm.n_tokens = 0

    # ---- Saving ----

    def _save(self) -> None:
        """End the request, and start to store the cacheable tokens, if any are new. The caller holds the lock."""
        llm = self._llm()
        if llm is not None:
            self._trim_cacheable(llm)
        if self._session is None:
            return
        held = with_media(self._cacheable, self._media)
        self._requests.end(self._session, held)
        if self._has_unsaved_tokens:
            self._has_unsaved_tokens = False
            self._session.save(held)

    def _save_unless_locked(self) -> None:
        """Save from a generator's finalizer, which may interrupt the very thread that holds the lock."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._save()
        finally:
            self._lock.release()

    def _trim_cacheable(self, llm: Llama) -> None:
        """Keep only the cacheable tokens that the context still holds. Llama can rewind without calling a hook."""
        n_kept = common_prefix_length(self._cacheable, llm.input_ids[: llm.n_tokens])
        while self._media and self._media[-1].end > n_kept:
            n_kept = min(n_kept, self._media.pop().position)
        self._cacheable = self._cacheable[:n_kept]


def _named_arguments(method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to a method of Llama by name, whether they were passed by name or by position."""
    _self, *names = inspect.signature(getattr(Llama, method_name)).parameters
    return dict(zip(names, args, strict=False)) | kwargs


def _close_caches_at_exit() -> None:
    for cache in list(_open_caches):
        if not cache._lock.locked():  # A daemon thread may be in the middle of a prefill.
            cache.close()


def _uninstall_caches_after_fork() -> None:
    """Leave a forked child without caches. It lacks their saving threads, so a flush there would never end."""
    for cache in list(_open_caches):
        cache._lock = threading.Lock()  # Another of the parent's threads may have held the old one.
        cache._uninstall()


atexit.register(_close_caches_at_exit)
os.register_at_fork(after_in_child=_uninstall_caches_after_fork)
