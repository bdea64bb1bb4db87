// The inner loops for each instruction set. The scalar ones, in gemm.cpp, gemm_i7.cpp and f16.cpp, define the results.
//
// A product is cut into blocks, which a block kernel multiplies. That cuts a block into tiles, whose sums stay in
// registers from the first input to the last.
#pragma once

#include "base/cpu.h"
#include "kernels/gemm.h"

#include <algorithm>
#include <array>

namespace kvseq::kernels {

// The most that a block has. The rows are a multiple of every tile's.
constexpr size_t kBlockRows = 72;
constexpr size_t kBlockPanels = 2;

// Rows of inputs, and panels of weights. 16-bit inputs have their weights widened to 16 bits, and aligned to 64 bytes.
// 7-bit inputs are multiplied as they are stored, with their bias.
template <class Input, class Weight> struct Block {
    Rows<const Input> in;
    size_t n_rows = 0;
    Rows<const Weight> panels;
    size_t n_panels = 0;
    size_t depth = 0; // the number of inputs, which is a multiple of 16
};
using I16Block = Block<int16_t, int16_t>;
using I7Block = Block<uint8_t, int8_t>;

// A block's sums, by panel and row. A kernel may put anything in those that the block does not have.
using PanelSums = std::array<int32_t, kPanelWidth>;
struct alignas(64) BlockSums : std::array<std::array<PanelSums, kBlockRows>, kBlockPanels> {};

template <class Block> using BlockKernel = void(const Block &block, BlockSums &sums);

// Most instruction sets have registers for a tile of one panel, and these many rows. A row's sums take two of AVX2's
// 16 registers, and these leave just enough for the operands.
constexpr size_t kI16TileRows = 6;
constexpr size_t kI7TileRows = 4;

// The block kernel of those instruction sets. The microkernel gets each tile as a block, and that tile's sums.
template <size_t TileRows, auto Microkernel, class Block> void by_tiles(const Block &block, BlockSums &sums) {
    for (size_t panel = 0; panel < block.n_panels; ++panel) {
        for (size_t row = 0; row < block.n_rows; row += TileRows) {
            const size_t n_rows = std::min(TileRows, block.n_rows - row);
            Microkernel(Block{block.in.at(row), n_rows, block.panels.at(panel), 1, block.depth}, &sums[panel][row]);
        }
    }
}

// Gives a tile's rows. A short tile is filled up by repeating its last row.
template <size_t TileRows, class Input>
std::array<const Input *, TileRows> padded_rows(Rows<const Input> in, size_t n_rows) {
    std::array<const Input *, TileRows> rows{};
    rows[0] = in.data;
    for (size_t r = 1; r < TileRows; ++r) {
        rows[r] = rows[r - 1] + (r < n_rows ? in.stride : 0);
    }
    return rows;
}

// Turns one row's sums for a panel into that part of a product.
inline void scale_sums(const PanelSums &sums, const PanelSums &bias, float unit, const float *scales, bool accumulate,
                       float *__restrict out) {
    if (!accumulate) {
        std::fill_n(out, kPanelWidth, 0.0F);
    }
#pragma GCC unroll 1 // so that GCC vectorizes the loop as a whole
    for (size_t n = 0; n < kPanelWidth; ++n) {
        out[n] += static_cast<float>(sums[n] - bias[n]) * (unit * scales[n]);
    }
}

// Computes a product's outputs for the block's panels, which start at `first_output`, in all rows. `bias` is taken from
// each row's sums.
template <class AnyProduct, class Block>
void multiply_panels(const AnyProduct &product, size_t first_output, Block block, BlockKernel<Block> *kernel,
                     const std::array<PanelSums, kBlockPanels> &bias) {
    std::array<float, kBlockPanels * kPanelWidth> scales{};
    for (size_t n = 0; n < block.n_panels * kPanelWidth; ++n) {
        scales[n] = product.scales ? product.scales[first_output + n] : 1;
    }
    for (size_t first_row = 0; first_row < product.rows; first_row += kBlockRows) {
        block.in = product.in.at(first_row);
        block.n_rows = std::min(kBlockRows, product.rows - first_row);
        BlockSums sums;
        kernel(block, sums);
        for (size_t r = 0; r < block.n_rows; ++r) {
            float *out = product.out[first_row + r] + first_output;
            for (size_t panel = 0; panel < block.n_panels; ++panel) {
                scale_sums(sums[panel][r], bias[panel], product.units[first_row + r], &scales[panel * kPanelWidth],
                           product.accumulate, out + panel * kPanelWidth);
            }
        }
    }
}

constexpr float kMaxF16 = 65504;

// Whether a row of this magnitude can be quantized. Within these limits a unit and its inverse are ordinary floats.
// NaN fails both comparisons.
inline bool is_quantizable(float magnitude) { return magnitude > 1e-20F && magnitude < 1e30F; }

// The conversions do whole vectors only, and return how many values they did.
#if KVSEQ_X86
void multiply_block_avx512(const I16Block &block, BlockSums &sums);
void multiply_block_avx512(const I7Block &block, BlockSums &sums);
void microkernel_i16_avx2(const I16Block &tile, PanelSums *sums);
void microkernel_i7_avx2(const I7Block &tile, PanelSums *sums);
size_t f16_to_f32_avx2(const uint16_t *from, float *to, size_t count);
size_t f32_to_f16_avx2(const float *from, uint16_t *to, size_t count);
#elif KVSEQ_ARM
void microkernel_i16_neon(const I16Block &tile, PanelSums *sums);
void microkernel_i7_neon(const I7Block &tile, PanelSums *sums);
size_t f16_to_f32_neon(const uint16_t *from, float *to, size_t count);
size_t f32_to_f16_neon(const float *from, uint16_t *to, size_t count);
#endif

} // namespace kvseq::kernels
