// Reads and writes a stage's vectors as floats, whatever the cache's type. llama.cpp rotates a quantized cache by a
// Hadamard transform, and the floats have that undone.
//
// Decoders use these functions, so the stored format fixes their arithmetic.
#pragma once

#include "base/rows.h"
#include "codec/common/geometry.h"
#include "kernels/gemm.h"
#include "state/kv.h"

namespace kvseq::codec {

// Reads positions [first, first + count), each into a row of slice.width() values. The geometry must fit `kv`.
void read_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> out);
// The inverse of read_values(), which rounds to the cache's type. It uses `in` as scratch.
void write_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> in);

// These copy one position's K and then its V as the cache holds them, which is exact_size() bytes.
size_t exact_size(const state::Kv &kv, const Slice &slice);
void read_exact(const state::Kv &kv, const Slice &slice, size_t position, uint8_t *out);
void write_exact(const state::Kv &kv, const Slice &slice, size_t position, const uint8_t *in);

// Applies the orthonormal Walsh-Hadamard transform, which is its own inverse, to every `block` values.
// A `block` of 0 leaves the values as they are.
void hadamard(float *values, size_t count, size_t block);

} // namespace kvseq::codec
