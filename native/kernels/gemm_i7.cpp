#include "kernels/gemm_i7.h"

#include "kernels/device.h"
#include "kernels/microkernels.h"

#include <algorithm>
#include <array>

namespace kvseq::kernels {
namespace {

void microkernel_i7_scalar(const I7Block &tile, PanelSums *sums) {
    for (size_t r = 0; r < tile.n_rows; ++r) {
        PanelSums row_sums{};
        for (size_t k = 0; k < tile.depth; k += 4) {
            const uint8_t *in = tile.in[r] + k;
            for (size_t n = 0; n < kPanelWidth; ++n) {
                const int8_t *weights = tile.panels.data + k * kPanelWidth + 4 * n;
                row_sums[n] += in[0] * weights[0] + in[1] * weights[1] + in[2] * weights[2] + in[3] * weights[3];
            }
        }
        sums[r] = row_sums;
    }
}

BlockKernel<I7Block> *choose_i7_kernel() {
    switch (isa()) {
#if KVSEQ_X86
    case Isa::avx512:
        return multiply_block_avx512;
    case Isa::avx2:
        return by_tiles<kI7TileRows, microkernel_i7_avx2>;
#elif KVSEQ_ARM
    case Isa::neon:
        return by_tiles<kI7TileRows, microkernel_i7_neon>;
#endif
    default:
        return by_tiles<kI7TileRows, microkernel_i7_scalar>;
    }
}

// Gives what the inputs' bias adds to each of a block's sums: its panels' product with a row of zeros as they are
// stored.
std::array<PanelSums, kBlockPanels> bias_in_sums(I7Block block, BlockKernel<I7Block> *kernel) {
    thread_local Bytes stored_zeros;
    stored_zeros.resize(std::max(stored_zeros.size(), block.depth), kI7Bias);
    block.in = {stored_zeros.data(), block.depth};
    block.n_rows = 1;
    BlockSums sums;
    kernel(block, sums);
    return {sums[0][0], sums[block.n_panels - 1][0]};
}

// The product is a copy, so that the compiler need not reload its members after each store.
void multiply_on_cpu(const ProductI7 product, BlockKernel<I7Block> *kernel) {
    const WeightsI7 &weights = product.weights;
    for (size_t first_output = 0; first_output < weights.outputs; first_output += kBlockPanels * kPanelWidth) {
        I7Block block;
        block.panels = {weights.packed + first_output * weights.inputs, kPanelWidth * weights.inputs};
        block.n_panels = std::min(kBlockPanels, (weights.outputs - first_output) / kPanelWidth);
        block.depth = weights.inputs;
        multiply_panels(product, first_output, block, kernel, bias_in_sums(block, kernel));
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
    BlockKernel<I7Block> *kernel = choose_i7_kernel();
    vectorized([&] { multiply_on_cpu(product, kernel); });
}

} // namespace kvseq::kernels
