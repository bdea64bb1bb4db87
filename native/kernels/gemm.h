// The codec's matrix products, and its conversions between f16 and f32.
//
// The results are the same, bit for bit, on every instruction set, and stored data depends on that. docs/format.md
// fixes the arithmetic under "Across stages", so neither the rounding nor the order of operations may change.
#pragma once

#include "base/bytes.h"
#include "base/rows.h"

namespace kvseq::kernels {

// Infinity stays infinity, and a NaN stays a NaN, though its payload may change.
void f16_to_f32(const uint16_t *from, float *to, size_t count);
// Rounds to nearest even, and saturates: the result is always finite. A NaN becomes the lowest finite value.
void f32_to_f16(const float *from, uint16_t *to, size_t count);

// Returns the largest absolute value, or NaN if there is one.
inline float largest_magnitude(const float *values, size_t count) {
    // Without their sign, floats sort as their bits do, with NaN above infinity. Unlike a maximum of floats, a maximum
    // of integers can be vectorized.
    int32_t largest = 0;
    for (size_t i = 0; i < count; ++i) {
        largest = std::max(largest, load<int32_t>(values + i) & INT32_MAX);
    }
    return load<float>(&largest);
}

class Device;

// Weights are packed in panels of this many outputs, which a microkernel reads from start to end.
constexpr size_t kPanelWidth = 16;

// A borrowed matrix that maps `inputs` values to `outputs`, both multiples of 16. Within a panel, each output has the
// weights of InputsPerStep consecutive inputs side by side, because one multiply-add instruction sums that many
// products.
template <size_t InputsPerStep> struct PackedWeights {
    static constexpr size_t kInputsPerStep = InputsPerStep;

    const int8_t *packed = nullptr;
    size_t inputs = 0;
    size_t outputs = 0;
    Device *device = nullptr; // where large products with these weights go, if not to the CPU

    // Gives the index of a weight in `packed`.
    static size_t place(size_t inputs, size_t output, size_t input) {
        const size_t panel_start = output / kPanelWidth * kPanelWidth * inputs;
        const size_t step_start = input / kInputsPerStep * kInputsPerStep * kPanelWidth;
        return panel_start + step_start + output % kPanelWidth * kInputsPerStep + input % kInputsPerStep;
    }
    int8_t at(size_t output, size_t input) const { return packed[place(inputs, output, input)]; }
};

// 8-bit weights, for 16-bit inputs.
using WeightsI8 = PackedWeights<2>;

// Gives the packed weights of the transpose, which maps `outputs` values to `inputs`.
std::vector<int8_t> transpose(const WeightsI8 &weights);

// Rounds a row to 16-bit integers, and returns the value of one unit. The unit is the smallest with which no sum of
// products with 8-bit weights can overflow 32 bits. A row that is all but zero, huge or not finite becomes zeros, with
// a unit of 0. `count` is a multiple of 16.
float quantize_row_i16(const float *from, int16_t *to, size_t count);

// The product of rows from quantize_row_i16() and 8-bit weights:
//     out[r][n] = units[r] * scales[n] * (sum over k < depth of in[r][k] * weights.at(n, k))
// The sum is exact, so its order does not matter. AVX2 also multiplies 16-bit integers at twice its rate for floats.
struct Product {
    Rows<const int16_t> in;
    const float *units = nullptr;
    size_t rows = 0;
    size_t depth = 0; // how many of the weights' inputs are used: a multiple of 16
    WeightsI8 weights;
    const float *scales = nullptr; // all 1 if null
    Rows<float> out;
    bool accumulate = false; // whether to add to `out`, or to overwrite it
};
void multiply(const Product &product);

// c[i][j] += sum over p < k of a(i, p) * b[p][j], for i < m and j < n, where a(i, p) is a[i][p], or a[p][i] if
// `transposed`. `n` is a multiple of 16.
void multiply_floats(Rows<const float> a, bool transposed, Rows<const float> b, Rows<float> c, size_t m, size_t n,
                     size_t k);

} // namespace kvseq::kernels
