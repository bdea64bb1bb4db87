"""Compress llama.cpp states that you keep yourself."""

from __future__ import annotations

from typing import Any

from pykvseq import _native
from pykvseq._native import Level, PathLike, ffi, lib

Bytes = bytes | bytearray | memoryview


def _span(data: Bytes) -> tuple[Any, int]:
    buffer = ffi.from_buffer(data)
    return buffer, len(buffer)


def compress(
    state: Bytes,
    model: PathLike,
    level: Level = "high",
    *,
    kl: float | None = None,
    profile: PathLike | None = None,
    directory: PathLike | None = None,
) -> bytes:
    """Return a sequence or context state, from a buffer or a file, as the bytes of a .kvsq file.

    Args:
        state: What llama.cpp saved, such as `llm.save_state().llama_state`.
        model: The GGUF that it was computed with.
        kl: The next-token KL to aim at, in place of `level`. Needs a profile.
        profile: A profile's file, in place of the one that `directory` has for the model.

    Raises:
        FormatError: The state is empty, truncated or not a state.
        ModelError: The model is missing, or of another shape.
        ProfileError: `kl` cannot be met, or `profile` is not for this model.
    """
    options = _native.options(model=model, level=level, kl=kl, profile=profile, directory=directory)
    return _native.call(lib.kvseq_compress, options, *_span(state))


def decompress(
    packed: Bytes, model: PathLike, *, profile: PathLike | None = None, directory: PathLike | None = None
) -> bytes:
    """Return the state that `packed` holds, in the form that it had.

    Raises:
        FormatError: `packed` is empty, truncated, damaged or not a .kvsq file.
        ModelError: The model is missing, or is not the one that the state was computed with.
        ProfileError: The profile that it was compressed with is missing.
    """
    options = _native.options(model=model, profile=profile, directory=directory)
    return _native.call(lib.kvseq_decompress, options, *_span(packed))


def inspect(packed: Bytes) -> dict[str, Any]:
    """Check the bytes of a .kvsq file, and describe them as `kvseq inspect --json` does."""
    _native.use_llama()
    return _native.report(lib.kvseq_inspect, *_span(packed))
