// The product of 16-bit rows and 8-bit weights.
//
// `#pragma GCC unroll 1` keeps a short loop from being unrolled, so that GCC vectorizes it as a whole.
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

void microkernel_i16_scalar(const I16Block &tile, PanelSums *sums) {
    for (size_t r = 0; r < tile.n_rows; ++r) {
        PanelSums row_sums{};
        for (size_t k = 0; k < tile.depth; k += 2) {
            const int16_t *weights = tile.panels.data + k * kPanelWidth;
            for (size_t n = 0; n < kPanelWidth; ++n) {
                row_sums[n] += tile.in[r][k] * weights[2 * n] + tile.in[r][k + 1] * weights[2 * n + 1];
            }
        }
        sums[r] = row_sums;
    }
}

BlockKernel<I16Block> *choose_i16_kernel() {
    switch (isa()) {
#if KVSEQ_X86
    case Isa::avx512:
        return multiply_block_avx512;
    case Isa::avx2:
        return by_tiles<kI16TileRows, microkernel_i16_avx2>;
#elif KVSEQ_ARM
    case Isa::neon:
        return by_tiles<kI16TileRows, microkernel_i16_neon>;
#endif
    default:
        return by_tiles<kI16TileRows, microkernel_i16_scalar>;
    }
}

// Gives this thread's buffer for a block's panels, when they are widened to 16 bits. Widening once serves every row.
Rows<int16_t> panel_buffer(size_t depth) {
    struct alignas(64) Step {
        std::array<int16_t, WeightsI8::kInputsPerStep * kPanelWidth> weights;
    };
    thread_local std::vector<Step> steps;
    steps.resize(kBlockPanels * depth / WeightsI8::kInputsPerStep);
    return {reinterpret_cast<int16_t *>(steps.data()), depth * kPanelWidth};
}

// The product is a copy, so that the compiler need not reload its members after each store.
void multiply_on_cpu(const Product product, BlockKernel<I16Block> *kernel) {
    const WeightsI8 &weights = product.weights;
    const Rows<int16_t> panels = panel_buffer(product.depth);
    for (size_t first_output = 0; first_output < weights.outputs; first_output += kBlockPanels * kPanelWidth) {
        I16Block block;
        block.panels = panels;
        block.n_panels = std::min(kBlockPanels, (weights.outputs - first_output) / kPanelWidth);
        block.depth = product.depth;
        for (size_t panel = 0; panel < block.n_panels; ++panel) {
            const size_t output = first_output + panel * kPanelWidth;
            std::copy_n(weights.packed + output * weights.inputs, panels.stride, panels[panel]);
        }
        multiply_panels(product, first_output, block, kernel, /*bias=*/{});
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
    BlockKernel<I16Block> *kernel = choose_i16_kernel();
    vectorized([&] { multiply_on_cpu(product, kernel); });
}

} // namespace kvseq::kernels
