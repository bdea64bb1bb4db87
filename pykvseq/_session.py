"""The functions of a kvseq_cache, as methods that take and return Python values. kvseq.h has their full contracts."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pykvseq import _native
from pykvseq._errors import KvseqError
from pykvseq._native import ffi, lib
from pykvseq._tokens import Tokens

_NO_TIMEOUT = -1


class Step(NamedTuple):
    """The result of `Session.advance`, from a kvseq_step.

    Attributes:
        n_ready: How many of the prompt's tokens the context now holds.
        n_exact: How many of those have exact KV. It is less than `n_ready` only with `reuse_edits`.
        stop: The position up to which the caller may evaluate before it calls `advance` again.
    """

    n_ready: int
    n_exact: int
    stop: int


class Session:
    """A kvseq_cache. One thread at a time may use it, and it must be closed.

    `attach` is kvseq_attach or kvseq_attach_engine. It gets `options`, from `_native.options`, and then `arguments`.

    Attributes:
        sequence_id: The sequence that the methods act on. A Llama has only sequence 0.
        can_rewind: Whether the model's sequences can be trimmed at any token, as speculative decoding needs.
        has_window: Whether the model has a sliding window.
    """

    def __init__(self, attach: Callable[..., int], options: Any, *arguments: object) -> None:
        self.sequence_id = 0
        self._options = options  # They own the connection to a shared store at a URL.
        result = ffi.new("kvseq_cache **")
        _native.check(self._call(attach, options, *arguments, result))
        self._handle: Any = result[0]
        self.can_rewind = bool(lib.kvseq_can_rewind(self._handle))
        self.has_window = bool(lib.kvseq_has_window(self._handle))

    def _call(self, function: Callable[..., int], *arguments: object) -> int:
        """Call a function that may read or change the sequence."""
        return function(*arguments)

    def retokenize(self, prompt: Tokens, request: Any = ffi.NULL) -> Tokens:
        """Return tokens that have the prompt's text, and that match as much as possible of what is stored."""
        result = _native.call_for_bytes(
            lib.kvseq_retokenize, self._handle, self.sequence_id, request, _c_array(prompt), len(prompt)
        )
        return np.frombuffer(result, np.int32)

    def note_exact(self, n_exact: int) -> None:
        """Tell the next `begin` that the KV after the first `n_exact` tokens is approximate."""
        _native.check(lib.kvseq_note_exact(self._handle, self.sequence_id, n_exact))

    def set_projector(self, path: str, settings: str) -> None:
        """Name the projector that encodes the media which are added from now on."""
        _native.check(lib.kvseq_set_projector(self._handle, os.fsencode(path), settings.encode()))

    def add_medium(self, name: bytes, n_tokens: int, n_positions: int, cells: Tokens | None) -> Tokens:
        """Return the tokens that stand for a medium in the next prompt. `cells` has its rows of position, x and y."""
        c_name = ffi.new("char[]", name)
        c_cells = ffi.NULL if cells is None else _c_array(cells)
        medium = ffi.new("kvseq_medium *", [c_name, n_tokens, n_positions, c_cells])
        tokens = np.empty(n_tokens, np.int32)
        _native.check(lib.kvseq_add_medium(self._handle, self.sequence_id, medium, _c_array(tokens)))
        return tokens

    def begin(self, prompt: Tokens, n_held: int, request: Any = ffi.NULL) -> None:
        """Start a prompt, of which the context already holds the first `n_held` tokens."""
        _native.check(
            self._call(lib.kvseq_begin, self._handle, self.sequence_id, request, _c_array(prompt), len(prompt), n_held)
        )

    def advance(self, n_held: int) -> Step:
        """Restore or take a checkpoint, if either is due after `n_held` tokens, and wait until that is done."""
        step: Any = ffi.new("kvseq_step *")
        _native.check(self._call(lib.kvseq_advance, self._handle, self.sequence_id, n_held, _NO_TIMEOUT, step))
        return Step(n_ready=step.n_ready, n_exact=step.n_exact, stop=step.stop)

    def draft(self, tokens: Tokens, max_tokens: int) -> Tokens:
        """Return up to `max_tokens` tokens that are likely to follow `tokens`, judging by the stored sequences."""
        draft_tokens = np.empty(max_tokens, np.int32)
        n_drafted = lib.kvseq_draft(
            self._handle, self.sequence_id, _c_array(tokens), len(tokens), _c_array(draft_tokens), max_tokens
        )
        return draft_tokens[:n_drafted]

    def save_progress(self, n_held: int) -> None:
        """Start to store the prompt's first `n_held` tokens, if enough of them are new."""
        _log_failure(self._call(lib.kvseq_save_progress, self._handle, self.sequence_id, n_held))

    def end(self) -> dict[str, Any]:
        """End the request, and return its record for `log_request`. It is empty if the request had ended already."""
        return _native.call_for_report(lib.kvseq_end, self._handle, self.sequence_id)

    def log_request(self, record: dict[str, Any]) -> dict[str, Any]:
        """Count and log a request. Return its "line", and the "counters" that it added to."""
        text = json.dumps(record).encode()
        return _native.call_for_report(lib.kvseq_log_request, self._handle, text, len(text))

    def save(self, tokens: Tokens) -> None:
        """Start to store the KV of `tokens`, which the context must hold. A failure is logged, and not raised."""
        _log_failure(self._call(lib.kvseq_save, self._handle, self.sequence_id, _c_array(tokens), len(tokens)))

    def note_prefill(self, n_tokens: int, seconds: float) -> None:
        """Report how long a prefill took, from which the cache decides when a restore is worth its time."""
        lib.kvseq_note_prefill(self._handle, n_tokens, seconds)

    def set_idle(self, is_idle: bool) -> None:
        """Say whether the cache may calibrate and compress in the background. Any thread may call this."""
        lib.kvseq_set_idle(self._handle, is_idle)

    def is_saving(self) -> bool:
        """Return whether any save is still being written."""
        return bool(lib.kvseq_is_saving(self._handle))

    def store_size(self) -> int:
        """Return the store's size on disk, in bytes. Any thread may call this."""
        return int(lib.kvseq_store_size(self._handle))

    def flush(self, seconds: float = _NO_TIMEOUT) -> None:
        """Wait until every save is on disk, or give up after `seconds`. A failure is logged, and not raised."""
        _log_failure(lib.kvseq_flush(self._handle, seconds))

    def close(self) -> None:
        """Flush and free the cache. Closing twice does nothing."""
        handle = self._handle
        self._handle = ffi.NULL
        lib.kvseq_detach(handle)


def _c_array(tokens: Tokens) -> Any:
    """Return an `int32_t *` to the tokens, without copying them."""
    return ffi.from_buffer("int32_t[]", tokens.data)


def _log_failure(status: int) -> None:
    try:
        _native.check(status)
    except (KvseqError, MemoryError) as error:
        _native.log.warning("kvseq: %s", error)
