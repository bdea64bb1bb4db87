// Matrix products in 7 bits by 7, for prediction across layers and within one.
//
// A prediction only has to be good and repeatable: the encoder codes whatever error it leaves. Rounding inputs of like
// size this far costs under 1% in bytes, and lets a CPU's byte multiplies run without saturating.
#pragma once

#include "kernels/gemm.h"

namespace kvseq::kernels {

// The largest magnitude of an input or a weight.
constexpr int kMaxI7 = 63;
// An input is stored with this added, because x86 multiplies unsigned bytes by signed ones.
constexpr int kI7Bias = 64;

// Weights within kMaxI7, for inputs of a byte each.
using WeightsI7 = PackedWeights<4>;

// Rounds a row to integers within kMaxI7, stores each plus kI7Bias, and returns the value of one unit. A row that is
// all but zero, huge or not finite becomes zeros, with a unit of 0.
float quantize_row_i7(const float *from, uint8_t *to, size_t count);
inline int value_of_i7(uint8_t stored) { return stored - kI7Bias; }

// The product of rows from quantize_row_i7() and 7-bit weights. The sum is exact:
//     out[r][n] = units[r] * scales[n] * (sum over k of value_of_i7(in[r][k]) * weights.at(n, k))
struct ProductI7 {
    Rows<const uint8_t> in;
    const float *units = nullptr;
    size_t rows = 0;
    WeightsI7 weights;
    const float *scales = nullptr;
    Rows<float> out;
    bool accumulate = false; // whether to add to `out`, or to overwrite it
};
void multiply(const ProductI7 &product);

} // namespace kvseq::kernels
