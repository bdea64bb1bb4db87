// A stage's values as floats, whatever the cache's type, and with its Hadamard rotation undone.
#pragma once

#include "codec/common/geometry.h"
#include "kernels/gemm.h"

namespace kvseq::codec {

// Positions [first, first + count), each a row of slice.width() values. The geometry must fit `kv`.
void read_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> out);
// Overwrites `in`.
void write_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> in);

// One position's own bytes, K's and then V's.
size_t exact_size(const state::Kv &kv, const Slice &slice);
void read_exact(const state::Kv &kv, const Slice &slice, size_t position, uint8_t *out);
void write_exact(const state::Kv &kv, const Slice &slice, size_t position, const uint8_t *in);

// The orthonormal Walsh-Hadamard transform of each `block` values, which is its own inverse.
void hadamard(float *values, size_t count, size_t block);

} // namespace kvseq::codec
