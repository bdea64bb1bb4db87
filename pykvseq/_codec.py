"""Compress and decompress llama.cpp states that the caller keeps, outside the store."""

from __future__ import annotations

from pykvseq import _native
from pykvseq._native import Level, PathLike, Report, ffi, lib

Bytes = bytes | bytearray | memoryview


def compress(
    state: Bytes,
    model: PathLike,
    level: Level = "high",
    *,
    kl: float | None = None,
    profile: PathLike | None = None,
    directory: PathLike | None = None,
) -> bytes:
    """Compress a sequence or context state, and return the bytes of a .kvsq file.

    Args:
        state: What llama.cpp saved to a buffer or a file, such as `llm.save_state().llama_state`.
        model: The GGUF file that the state was computed with.
        level: The fidelity to compress at.
        kl: The next-token KL divergence to aim at, in place of `level`. It needs a profile.
        profile: A calibration profile's file, in place of the one that `directory` has for the model.
        directory: The cache's folder, which holds the profiles. Default: as for `attach`.

    Raises:
        FormatError: `state` is empty, truncated or not a state.
        ModelError: The model is missing, or its cache has another shape than the state.
        ProfileError: `kl` cannot be met, or `profile` is not for this model.
    """
    _native.bind_pinned_llama()  # `replay` runs the model.
    options = _native.options(model=model, level=level, kl=kl, profile=profile, directory=directory)
    buffer = ffi.from_buffer(state)
    return _native.call_for_bytes(lib.kvseq_compress, options, buffer, len(buffer))


def decompress(
    packed: Bytes, model: PathLike, *, profile: PathLike | None = None, directory: PathLike | None = None
) -> bytes:
    """Return the state that the bytes of a .kvsq file hold, in the form in which llama.cpp saved it.

    Args:
        packed: What `compress` returned, or the bytes of a file from `kvseq compress`.
        model: The GGUF file that the state was computed with.
        profile: The file of the profile that the state was compressed with, if `directory` does not have it.
        directory: The cache's folder, which holds the profiles. Default: as for `attach`.

    Raises:
        FormatError: `packed` is empty, truncated, damaged or not a .kvsq file.
        ModelError: The model is missing, or is not the one that the state was computed with.
        ProfileError: The profile that the state was compressed with is missing.
    """
    _native.bind_pinned_llama()  # Decoding some files runs the model.
    options = _native.options(model=model, profile=profile, directory=directory)
    buffer = ffi.from_buffer(packed)
    return _native.call_for_bytes(lib.kvseq_decompress, options, buffer, len(buffer))


def inspect(packed: Bytes) -> Report:
    """Check the bytes of a .kvsq file, and describe them as `kvseq inspect --json` does.

    Raises:
        FormatError: `packed` is empty, truncated, damaged or not a .kvsq file.
    """
    buffer = ffi.from_buffer(packed)
    return _native.call_for_report(lib.kvseq_inspect, buffer, len(buffer))
