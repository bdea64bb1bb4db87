// The codec's arithmetic. Results are the same, bit for bit, on every instruction set.
#pragma once

#include "base/bytes.h"
#include "base/rows.h"

namespace kvseq::kernels {

// Infinity and NaN are kept as such, without their payload.
void f16_to_f32(const uint16_t *from, float *to, size_t count);
// Rounds to nearest, and saturates: the result is always finite.
void f32_to_f16(const float *from, uint16_t *to, size_t count);

// NaN if there is one. Comparing bits lets the loop vectorize.
inline float largest_magnitude(const float *values, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; ++i) {
        largest = std::max(largest, load<int32_t>(values + i) & INT32_MAX);
    }
    return load<float>(&largest);
}

class Device;

// An 8-bit matrix that maps `inputs` values to `outputs`, both multiples of 16.
struct WeightsI8 {
    const int8_t *packed = nullptr;
    size_t inputs = 0, outputs = 0;
    Device *device = nullptr; // where large products with it go, if not to the CPU

    // The order in which the kernel reads them: 16 outputs by 2 inputs at a time.
    static size_t place(size_t inputs, size_t output, size_t input) {
        return output / 16 * 16 * inputs + input / 2 * 32 + output % 16 * 2 + input % 2;
    }
    int8_t at(size_t output, size_t input) const { return packed[place(inputs, output, input)]; }
    std::vector<int8_t> transposed() const;
};

// Rounds a row to 16-bit integers, as finely as leaves no sum of products with 8-bit weights able to
// overflow 32 bits. Returns the value of one unit. `count` is a multiple of 16.
float quantize_row_i16(const float *from, int16_t *to, size_t count);

// out[r][n] = (out[r][n] +) units[r] * scales[n] * sum over k < depth of in[r][k] * weights(n, k).
// The sum is exact. AVX2 multiplies 16-bit integers at twice its rate for floats.
struct Product {
    Rows<const int16_t> in;
    const float *units = nullptr;
    size_t rows = 0, depth = 0;
    WeightsI8 weights;
    const float *scales = nullptr; // all 1 if null
    Rows<float> out;
    bool accumulate = false;
};
void multiply(const Product &product);

// c[i][j] += sum over p < k of a(i, p) * b[p][j], where a(i, p) is a[i][p], or a[p][i] if `transposed`.
// `n` is a multiple of 16.
void multiply_floats(Rows<const float> a, bool transposed, Rows<const float> b, Rows<float> c, size_t m, size_t n,
                     size_t k);

} // namespace kvseq::kernels
