// `#pragma GCC unroll 1` keeps a short loop from being unrolled, so that GCC vectorizes it as a whole.
#include "kernels/gemm_i7.h"

#include "kernels/device.h"
#include "kernels/microkernels.h"

#include <algorithm>
#include <array>

namespace kvseq::kernels {
namespace {

void microkernel_i7_scalar(const I7Rows &rows, const int8_t *panel, size_t depth, I7Tile &sums) {
    sums = {};
    for (size_t r = 0; r < kI7TileRows; ++r) {
        for (size_t k = 0; k < depth; k += 4) {
            const uint8_t *in = rows[r] + k;
            for (size_t n = 0; n < kPanelWidth; ++n) {
                const int8_t *weights = panel + k * kPanelWidth + 4 * n;
                sums[r][n] += in[0] * weights[0] + in[1] * weights[1] + in[2] * weights[2] + in[3] * weights[3];
            }
        }
    }
}

I7Microkernel *choose_i7_microkernel() {
    switch (isa()) {
#if KVSEQ_X86
    case Isa::avx512:
        return microkernel_i7_avx512;
    case Isa::avx2:
        return microkernel_i7_avx2;
#elif KVSEQ_ARM
    case Isa::neon:
        return microkernel_i7_neon;
#endif
    default:
        return microkernel_i7_scalar;
    }
}

// Gives what the inputs' bias adds to each of a panel's sums: its product with a row of zeros as they are stored.
PanelSums bias_in_sums(const int8_t *panel, size_t depth, I7Microkernel *microkernel) {
    thread_local Bytes stored_zeros;
    stored_zeros.resize(std::max(stored_zeros.size(), depth), kI7Bias);
    I7Rows rows{};
    rows.fill(stored_zeros.data());
    I7Tile sums;
    microkernel(rows, panel, depth, sums);
    return sums[0];
}

// A microkernel always takes a whole tile, so past the end the last row is repeated.
I7Rows rows_of_tile(Rows<const uint8_t> in, size_t first_row, size_t n_rows) {
    I7Rows tile{};
    for (size_t r = 0; r < kI7TileRows; ++r) {
        tile[r] = in[std::min(first_row + r, n_rows - 1)];
    }
    return tile;
}

// The product is a copy, so that the compiler need not reload its members after each store.
void multiply_on_cpu(const ProductI7 product, I7Microkernel *microkernel) {
    const WeightsI7 &weights = product.weights;
    for (size_t first_output = 0; first_output < weights.outputs; first_output += kPanelWidth) {
        const int8_t *panel = weights.packed + first_output * weights.inputs;
        const float *scales = product.scales + first_output;
        const PanelSums bias = bias_in_sums(panel, weights.inputs, microkernel);
        for (size_t first_row = 0; first_row < product.rows; first_row += kI7TileRows) {
            I7Tile sums;
            microkernel(rows_of_tile(product.in, first_row, product.rows), panel, weights.inputs, sums);
            for (size_t r = 0; r < std::min(kI7TileRows, product.rows - first_row); ++r) {
                float *__restrict out = product.out[first_row + r] + first_output;
                const float unit = product.units[first_row + r];
                if (!product.accumulate) {
                    std::fill_n(out, kPanelWidth, 0.0F);
                }
#pragma GCC unroll 1
                for (size_t n = 0; n < kPanelWidth; ++n) {
                    out[n] += static_cast<float>(sums[r][n] - bias[n]) * (unit * scales[n]);
                }
            }
        }
    }
}

// A byte may alias anything, so this loop only vectorizes if its pointers and its count are parameters.
void round_to_i7(const float *__restrict from, float inverse_unit, uint8_t *__restrict to, size_t count) {
    // With the bias every value is positive, so adding a half and truncating rounds to nearest.
    constexpr float kBiasAndHalf = kI7Bias + 0.5F;
    for (size_t i = 0; i < count; ++i) {
        to[i] = static_cast<uint8_t>(static_cast<int32_t>(from[i] * inverse_unit + kBiasAndHalf));
    }
}

} // namespace

float quantize_row_i7(const float *from, uint8_t *to, size_t count) {
    float unit = 0;
    vectorized([&unit, from, to, count] {
        const float largest = largest_magnitude(from, count);
        if (!is_quantizable(largest)) {
            std::fill_n(to, count, kI7Bias);
            return;
        }
        unit = largest / kMaxI7;
        round_to_i7(from, 1 / unit, to, count);
    });
    return unit;
}

void multiply(const ProductI7 &product) {
    if (multiply_on_device(product)) {
        return;
    }
    I7Microkernel *microkernel = choose_i7_microkernel();
    vectorized([&] { multiply_on_cpu(product, microkernel); });
}

} // namespace kvseq::kernels
