"""What a level is compared with: a state rounded as llama.cpp's quantized caches round it."""

from __future__ import annotations

import ctypes
import struct

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

_BLOCK = 64  # of the Hadamard rotation


def _hadamard() -> NDArray[np.float32]:
    signs = [[(-1) ** (row & column).bit_count() for column in range(_BLOCK)] for row in range(_BLOCK)]
    return np.array(signs, np.float32) / np.float32(_BLOCK**0.5)


def round_cache(llm: llama_cpp.Llama, cache_type: str) -> None:
    """Round what a Llama holds, in place. It must be a plain model with flash attention and an f16 cache."""
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llm.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(llm.ctx, state, len(state), 0)
    (n_cells,) = struct.unpack_from("<I", state, 12)  # docs/format.md has the layout
    kind, rotation = gguf.GGMLQuantizationType[cache_type.upper()], _hadamard()
    at = 16 + 12 * n_cells + 16
    while at < len(state):
        _, row_bytes = struct.unpack_from("<iQ", state, at)
        values = np.frombuffer(state, np.float16, n_cells * row_bytes // 2, at + 12).reshape(-1, _BLOCK)
        values[:] = gguf.quants.dequantize(gguf.quants.quantize(values @ rotation, kind), kind) @ rotation
        at += 12 + values.nbytes
    if llama_cpp.llama_state_seq_set_data(llm.ctx, state, len(state), 0) != len(state):
        raise RuntimeError("llama.cpp refused the rounded state")
