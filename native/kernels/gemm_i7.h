// Matrix products in 7 bits by 7, for prediction across layers.
//
// A prediction only has to be good and repeatable: the encoder codes whatever it leaves. Rounding its
// inputs this far costs about 0.3% in bytes, and lets a CPU's byte multiplies run without saturating.
#pragma once

#include "kernels/gemm.h"

namespace kvseq::kernels {

constexpr int kMaxI7 = 63;

// Maps `inputs` values to `outputs`, both multiples of 16, with weights within kMaxI7.
struct WeightsI7 {
    const int8_t *packed = nullptr;
    size_t inputs = 0, outputs = 0;
    Device *device = nullptr;

    // The order in which the kernel reads them: 16 outputs by 4 inputs at a time.
    static size_t place(size_t inputs, size_t output, size_t input) {
        return output / 16 * 16 * inputs + input / 4 * 64 + output % 16 * 4 + input % 4;
    }
};

// Rounds a row to integers within kMaxI7, each stored plus 64. Returns the value of one unit.
float quantize_row_i7(const float *from, uint8_t *to, size_t count);
inline int value_of_i7(uint8_t stored) { return stored - 64; }

// out[r][n] = units[r] * scales[n] * sum over k of value_of_i7(in[r][k]) * weights(n, k). The sum is exact.
void multiply_i7(Rows<const uint8_t> in, const float *units, size_t rows, const WeightsI7 &weights, const float *scales,
                 Rows<float> out);

} // namespace kvseq::kernels
