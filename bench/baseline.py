"""What a level is compared with: a finished state, rounded as llama.cpp's quantized caches round it."""

from __future__ import annotations

import ctypes
import struct

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

# llama.cpp rotates each block of this many channels with a Hadamard matrix before it quantizes them.
_BLOCK = 64

# The parts of a sequence's state, which docs/format.md describes.
_STATE_HEADER = struct.Struct("<12xI")  # cells
_CELL_BYTES = 12
_LAYERS_HEADER_BYTES = 16
_TENSOR_HEADER = struct.Struct("<4xQ")  # bytes of a row


def _hadamard() -> NDArray[np.float32]:
    signs = [[(-1) ** (row & column).bit_count() for column in range(_BLOCK)] for row in range(_BLOCK)]
    return np.array(signs, np.float32) / np.float32(_BLOCK**0.5)


def round_cache(llm: llama_cpp.Llama, cache_type: str) -> None:
    """Round what a Llama holds, in place. It must be a plain model with flash attention and an f16 cache."""
    ggml_type = gguf.GGMLQuantizationType[cache_type.upper()]
    rotation = _hadamard()  # The matrix is its own inverse.
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llm.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(llm.ctx, state, len(state), 0)

    (n_cells,) = _STATE_HEADER.unpack_from(state)
    offset = _STATE_HEADER.size + n_cells * _CELL_BYTES + _LAYERS_HEADER_BYTES
    while offset < len(state):
        (row_bytes,) = _TENSOR_HEADER.unpack_from(state, offset)
        offset += _TENSOR_HEADER.size
        tensor = np.frombuffer(state, np.uint8, n_cells * row_bytes, offset)
        blocks = tensor.view(np.float16).reshape(-1, _BLOCK)
        quantized = gguf.quants.quantize(blocks @ rotation, ggml_type)
        blocks[:] = gguf.quants.dequantize(quantized, ggml_type) @ rotation
        offset += tensor.nbytes

    if llama_cpp.llama_state_seq_set_data(llm.ctx, state, len(state), 0) != len(state):
        raise RuntimeError("llama.cpp refused the rounded state")
