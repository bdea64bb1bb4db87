"""The functions of a kvseq_cache, as methods that take and return Python values. kvseq.h has their full contracts."""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pykvseq import _native
from pykvseq._errors import ArgumentError, KvseqError
from pykvseq._native import ffi, lib
from pykvseq._tokens import Tokens

if TYPE_CHECKING:
    from llama_cpp import Llama

_SEQUENCE_ID = 0  # A Llama uses this one sequence of its context.
_NO_TIMEOUT = -1
_ALL_LAYERS = -1


class Step(NamedTuple):
    """The result of `Session.advance`, from a kvseq_step.

    Attributes:
        n_ready: How many of the prompt's tokens the context now holds.
        n_exact: How many of those have exact KV. It is less than `n_ready` only if KV was reused after an edit.
        stop: The position up to which the caller may evaluate before it calls `advance` again.
    """

    n_ready: int
    n_exact: int
    stop: int


class Session:
    """A kvseq_cache on a Llama's context. One thread at a time may use it, and it must be closed.

    `settings` are options for `_native.options`. Opening a session empties the context.

    Attributes:
        can_rewind: Whether the model's sequences can be trimmed at any token, as speculative decoding needs.
    """

    def __init__(self, llm: Llama, **settings: object) -> None:
        if not llm._ctx.ctx or llm.model_params.vocab_only:
            raise ArgumentError("this Llama is closed, or has no weights")
        # The options are kept because they own the connection to a shared store at a URL.
        self._options = _native.options(**_model_options(llm), **settings)

        context = ffi.cast("struct llama_context *", llm._ctx.ctx)
        params = ffi.cast("struct llama_context_params *", ctypes.addressof(llm.context_params))
        result = ffi.new("kvseq_cache **")
        _native.check(lib.kvseq_attach(self._options, context, params, result))
        self._handle: Any = result[0]
        self.can_rewind = bool(lib.kvseq_can_rewind(self._handle))

    def begin(self, prompt: Tokens, n_held: int) -> None:
        """Start a prompt, of which the context already holds the first `n_held` tokens."""
        _native.check(lib.kvseq_begin(self._handle, _SEQUENCE_ID, ffi.NULL, _c_array(prompt), len(prompt), n_held))

    def advance(self, n_held: int) -> Step:
        """Restore or take a checkpoint, if either is due after `n_held` tokens, and wait until that is done."""
        step: Any = ffi.new("kvseq_step *")
        _native.check(lib.kvseq_advance(self._handle, _SEQUENCE_ID, n_held, _NO_TIMEOUT, step))
        return Step(n_ready=step.n_ready, n_exact=step.n_exact, stop=step.stop)

    def draft(self, tokens: Tokens, max_tokens: int) -> Tokens:
        """Return up to `max_tokens` tokens that are likely to follow `tokens`, judging by the stored sequences."""
        draft_tokens = np.empty(max_tokens, np.int32)
        n_drafted = lib.kvseq_draft(
            self._handle, _SEQUENCE_ID, _c_array(tokens), len(tokens), _c_array(draft_tokens), max_tokens
        )
        return draft_tokens[:n_drafted]

    def save(self, tokens: Tokens) -> None:
        """Start to store the KV of `tokens`, which the context must hold. A failure is logged, and not raised."""
        _log_failure(lib.kvseq_save(self._handle, _SEQUENCE_ID, _c_array(tokens), len(tokens)))

    def note_prefill(self, n_tokens: int, seconds: float) -> None:
        """Report how long a prefill took, from which the cache decides when a restore is worth its time."""
        lib.kvseq_note_prefill(self._handle, n_tokens, seconds)

    def flush(self) -> None:
        """Wait until every save is on disk. A failure is logged, and not raised."""
        _log_failure(lib.kvseq_flush(self._handle, _NO_TIMEOUT))

    def close(self) -> None:
        """Flush and free the cache. Closing twice does nothing."""
        handle = self._handle
        self._handle = ffi.NULL
        lib.kvseq_detach(handle)


def _model_options(llm: Llama) -> dict[str, object]:
    """Return the options that describe a Llama's model, since kvseq cannot ask a context for them."""
    lora = None
    if llm.lora_path:
        lora = f"{os.fspath(llm.lora_path)}:{llm.lora_scale!r}"
    overrides = llm.kv_overrides or {}
    return {
        "model": llm.model_path,
        "lora_scaled": lora,
        "override_kv": [_format_override(key, value) for key, value in overrides.items()],
        "threads": llm.n_threads_batch,
        "n_gpu_layers": max(llm.model_params.n_gpu_layers, _ALL_LAYERS),  # Any negative number means all layers.
    }


def _format_override(key: str, value: bool | int | float | str) -> str:
    """Spell one of a Llama's `kv_overrides` as llama.cpp's --override-kv does."""
    if isinstance(value, bool):
        return f"{key}=bool:{str(value).lower()}"
    if isinstance(value, int):
        return f"{key}=int:{value:d}"
    if isinstance(value, float):
        return f"{key}=float:{value}"
    return f"{key}=str:{value}"


def _c_array(tokens: Tokens) -> Any:
    """Return an `int32_t *` to the tokens, without copying them."""
    return ffi.from_buffer("int32_t[]", tokens.data)


def _log_failure(status: int) -> None:
    try:
        _native.check(status)
    except (KvseqError, MemoryError) as error:
        _native.log.warning("kvseq: %s", error)
