// The product of 16-bit rows and 8-bit weights.
//
// `#pragma GCC unroll 1` keeps a loop over a panel's width from being unrolled, so that GCC vectorizes it as a whole.
#include "kernels/gemm.h"

#include "kernels/device.h"
#include "kernels/microkernels.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kvseq::kernels {
namespace {

// A weight's magnitude is at most 128. So if a row's magnitudes add up to at most this many units, its sums stay below
// 2^31 (128 * 16,777,216), with room for every value to have been rounded up.
constexpr float kMaxUnitsInRow = 16e6F;

// Adds up the magnitudes in 16 lanes, and then folds the lanes in half until one is left. The format fixes this order.
float sum_of_magnitudes(const float *values, size_t count) {
    constexpr size_t kLanes = 16;
    std::array<float, kLanes> sums{};
    for (size_t i = 0; i < count; i += kLanes) {
#pragma GCC unroll 1
        for (size_t lane = 0; lane < kLanes; ++lane) {
            sums[lane] += std::abs(values[i + lane]);
        }
    }
    for (size_t n_left = kLanes / 2; n_left > 0; n_left /= 2) {
        for (size_t lane = 0; lane < n_left; ++lane) {
            sums[lane] += sums[lane + n_left];
        }
    }
    return sums[0];
}

void microkernel_i16_scalar(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, I16Tile &sums) {
    for (size_t r = 0; r < rows; ++r) {
        PanelSums row_sums{};
        for (size_t k = 0; k < depth; k += 2) {
            const int16_t *weights = panel + k * kPanelWidth;
            for (size_t n = 0; n < kPanelWidth; ++n) {
                row_sums[n] += in[r][k] * weights[2 * n] + in[r][k + 1] * weights[2 * n + 1];
            }
        }
        sums[r] = row_sums;
    }
}

I16Microkernel *choose_i16_microkernel() {
    switch (isa()) {
#if KVSEQ_X86
    case Isa::avx512:
        return microkernel_i16_avx512;
    case Isa::avx2:
        return microkernel_i16_avx2;
#elif KVSEQ_ARM
    case Isa::neon:
        return microkernel_i16_neon;
#endif
    default:
        return microkernel_i16_scalar;
    }
}

// Gives this thread's buffer for a panel that is widened to 16 bits. Widening it once serves every row.
int16_t *panel_buffer(size_t depth) {
    struct alignas(64) Step {
        std::array<int16_t, WeightsI8::kInputsPerStep * kPanelWidth> weights;
    };
    thread_local std::vector<Step> steps;
    steps.resize(depth / WeightsI8::kInputsPerStep);
    return reinterpret_cast<int16_t *>(steps.data());
}

// The product is a copy, so that the compiler need not reload its members after each store.
void multiply_on_cpu(const Product product, I16Microkernel *microkernel) {
    const WeightsI8 &weights = product.weights;
    int16_t *panel = panel_buffer(product.depth);
    for (size_t first_output = 0; first_output < weights.outputs; first_output += kPanelWidth) {
        std::copy_n(weights.packed + first_output * weights.inputs, product.depth * kPanelWidth, panel);
        std::array<float, kPanelWidth> scales{};
        for (size_t n = 0; n < kPanelWidth; ++n) {
            scales[n] = product.scales ? product.scales[first_output + n] : 1;
        }

        for (size_t first_row = 0; first_row < product.rows; first_row += kI16TileRows) {
            const size_t n_rows = std::min(kI16TileRows, product.rows - first_row);
            alignas(32) I16Tile sums;
            microkernel(product.in.at(first_row), n_rows, panel, product.depth, sums);
            for (size_t r = 0; r < n_rows; ++r) {
                float *__restrict out = product.out[first_row + r] + first_output;
                const float unit = product.units[first_row + r];
                if (!product.accumulate) {
                    std::fill_n(out, kPanelWidth, 0.0F);
                }
#pragma GCC unroll 1
                for (size_t n = 0; n < kPanelWidth; ++n) {
                    out[n] += static_cast<float>(sums[r][n]) * (unit * scales[n]);
                }
            }
        }
    }
}

// Transposes 16 outputs by 16 inputs. Two outputs' weights for two inputs are four adjacent bytes, both before and
// after, so they move together, and only the middle two change places.
void transpose_square(const int8_t *from, int8_t *to) {
    for (size_t input = 0; input < kPanelWidth; input += 2) {
        for (size_t output = 0; output < kPanelWidth; output += 2) {
            const auto four = load<std::array<int8_t, 4>>(from + input * kPanelWidth + output * 2);
            put(to + output * kPanelWidth + input * 2, std::array{four[0], four[2], four[1], four[3]});
        }
    }
}

} // namespace

std::vector<int8_t> transpose(const WeightsI8 &weights) {
    std::vector<int8_t> result(weights.inputs * weights.outputs);
    for (size_t output = 0; output < weights.outputs; output += kPanelWidth) {
        for (size_t input = 0; input < weights.inputs; input += kPanelWidth) {
            const size_t from = WeightsI8::place(weights.inputs, output, input);
            const size_t to = WeightsI8::place(weights.outputs, input, output);
            transpose_square(weights.packed + from, &result[to]);
        }
    }
    return result;
}

float quantize_row_i16(const float *from, int16_t *to, size_t count) {
    float unit = 0;
    vectorized([&unit, from, to, count] {
        const float total = sum_of_magnitudes(from, count);
        if (!is_quantizable(total)) {
            std::fill_n(to, count, 0);
            return;
        }
        unit = std::max(largest_magnitude(from, count) / INT16_MAX, total / kMaxUnitsInRow);
        const float inverse = 1 / unit;
        for (size_t i = 0; i < count; ++i) {
            // Adding a half away from zero, and then truncating, rounds to nearest.
            to[i] = static_cast<int16_t>(static_cast<int32_t>(from[i] * inverse + std::copysign(0.5F, from[i])));
        }
    });
    return unit;
}

void multiply(const Product &product) {
    if (multiply_on_device(product)) {
        return;
    }
    I16Microkernel *microkernel = choose_i16_microkernel();
    vectorized([&] { multiply_on_cpu(product, microkernel); });
}

} // namespace kvseq::kernels
