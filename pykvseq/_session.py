"""A kvseq_cache on a Llama's context, as plain methods."""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pykvseq import _native
from pykvseq._errors import ArgumentError, KvseqError
from pykvseq._native import ffi, lib

if TYPE_CHECKING:
    from llama_cpp import Llama

Tokens = NDArray[np.int32]

_SEQUENCE = 0  # the only one that Llama uses


def common_prefix(a: Tokens, b: Tokens) -> int:
    count = min(len(a), len(b))
    differences = np.flatnonzero(a[:count] != b[:count])
    return int(differences[0]) if len(differences) else count


def _override(key: str, value: bool | int | float | str) -> str:
    """Spell one of `kv_overrides` as llama.cpp's --override-kv does."""
    if isinstance(value, bool):
        return f"{key}=bool:{str(value).lower()}"
    if isinstance(value, int):
        return f"{key}=int:{value:d}"
    return f"{key}=float:{value}" if isinstance(value, float) else f"{key}=str:{value}"


class Step(NamedTuple):
    """A kvseq_step."""

    n_ready: int
    n_exact: int
    stop: int


class Session:
    """Once it is open, a failure to save is a logged warning."""

    def __init__(self, llm: Llama, **settings: object) -> None:
        if not llm._ctx.ctx or llm.model_params.vocab_only:
            raise ArgumentError("this Llama is closed, or has no weights")
        self._options = _native.options(
            model=llm.model_path,
            lora_scaled=f"{os.fspath(llm.lora_path)}:{llm.lora_scale!r}" if llm.lora_path else None,
            override_kv=[_override(key, value) for key, value in (llm.kv_overrides or {}).items()],
            threads=llm.n_threads_batch,
            n_gpu_layers=max(llm.model_params.n_gpu_layers, -1),
            **settings,
        )
        context = ffi.cast("struct llama_context *", llm._ctx.ctx)
        params = ffi.cast("struct llama_context_params *", ctypes.addressof(llm.context_params))
        handle = ffi.new("kvseq_cache **")
        _native.check(lib.kvseq_attach(self._options, context, params, handle))
        self._handle: Any = handle[0]
        self.can_rewind = bool(lib.kvseq_can_rewind(self._handle))

    def begin(self, prompt: Tokens, n_held: int) -> None:
        tokens = ffi.from_buffer("int32_t[]", prompt.data)
        _native.check(lib.kvseq_begin(self._handle, _SEQUENCE, ffi.NULL, tokens, len(prompt), n_held))

    def advance(self, n_held: int) -> Step:
        step: Any = ffi.new("kvseq_step *")
        _native.check(lib.kvseq_advance(self._handle, _SEQUENCE, n_held, -1, step))
        return Step(step.n_ready, step.n_exact, step.stop)

    def draft(self, tokens: Tokens, most: int) -> Tokens:
        guessed = np.empty(most, np.int32)
        known, room = (ffi.from_buffer("int32_t[]", array.data) for array in (tokens, guessed))
        return guessed[: lib.kvseq_draft(self._handle, _SEQUENCE, known, len(tokens), room, most)]

    def save(self, tokens: Tokens) -> None:
        self._warn_on(lib.kvseq_save(self._handle, _SEQUENCE, ffi.from_buffer("int32_t[]", tokens.data), len(tokens)))

    def note_prefill(self, n_tokens: int, seconds: float) -> None:
        lib.kvseq_note_prefill(self._handle, n_tokens, seconds)

    def flush(self) -> None:
        self._warn_on(lib.kvseq_flush(self._handle, -1))

    def close(self) -> None:
        handle, self._handle = self._handle, ffi.NULL
        lib.kvseq_detach(handle)

    @staticmethod
    def _warn_on(status: int) -> None:
        try:
            _native.check(status)
        except (KvseqError, MemoryError) as error:
            _native.log.warning("kvseq: %s", error)
