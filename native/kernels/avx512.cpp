// The block kernels for AVX-512 with VNNI, whose one instruction multiplies a step of inputs and adds to the sums.
//
// GCC keeps the sums in memory if the rows are a loop or the multiply-adds are intrinsics. So the rows are a parameter
// pack, where `(statement, ...)` repeats the statement for each Row, and the multiply-adds are in assembly.
#include "kernels/microkernels.h"

#if KVSEQ_X86
#include <immintrin.h>
#include <utility>

namespace kvseq::kernels {
namespace {

// One register holds the sums of a whole panel.
using SumVector = int32_t __attribute__((vector_size(kPanelWidth * sizeof(int32_t))));

// Loads limit the speed, so a tile has both of a block's panels, and each input that is loaded serves two of them.
struct RowSums {
    SumVector left{};
    SumVector right{};
};

// Adds to each sum its two weights times the two 16-bit inputs.
KVSEQ_AVX512 inline SumVector add_step(SumVector sums, __m512i weights, const int16_t *inputs) {
    asm("vpdpwssd %[inputs], %[weights], %[sums]"
        : [sums] "+v"(sums)
        : [weights] "v"(weights), [inputs] "v"(_mm512_set1_epi32(load<int32_t>(inputs))));
    return sums;
}

// Adds to each sum its four signed weights times the four unsigned 8-bit inputs.
KVSEQ_AVX512 inline SumVector add_step(SumVector sums, __m512i weights, const uint8_t *inputs) {
    asm("vpdpbusd %[weights], %[inputs], %[sums]"
        : [sums] "+v"(sums)
        : [inputs] "v"(_mm512_set1_epi32(load<int32_t>(inputs))), [weights] "v"(weights));
    return sums;
}

// Multiplies the block's rows from `first` on, one for each Row. A block of one panel has it twice.
template <class Input, class Weight, size_t... Row>
KVSEQ_AVX512 void multiply_tile(const Block<Input, Weight> &block, size_t first, BlockSums &out,
                                std::index_sequence<Row...>) {
    constexpr size_t kStep = sizeof(int32_t) / sizeof(Input);
    const auto rows = padded_rows<sizeof...(Row)>(block.in.at(first), block.n_rows - first);
    const Weight *left_panel = block.panels[0];
    const Weight *right_panel = block.panels[block.n_panels - 1];
    RowSums sums[sizeof...(Row)];
    for (size_t k = 0; k < block.depth; k += kStep) {
        const __m512i left = _mm512_loadu_si512(left_panel + k * kPanelWidth);
        const __m512i right = _mm512_loadu_si512(right_panel + k * kPanelWidth);
        ((sums[Row] = {add_step(sums[Row].left, left, rows[Row] + k), add_step(sums[Row].right, right, rows[Row] + k)}),
         ...);
    }
    (_mm512_store_si512(out[0][first + Row].data(), reinterpret_cast<__m512i>(sums[Row].left)), ...);
    (_mm512_store_si512(out[1][first + Row].data(), reinterpret_cast<__m512i>(sums[Row].right)), ...);
}

template <class Block> void multiply_block(const Block &block, BlockSums &sums) {
    constexpr size_t kTileRows = 8;
    constexpr size_t kShortTileRows = 2;
    for (size_t first = 0; first < block.n_rows; first += kTileRows) {
        if (block.n_rows - first > kShortTileRows) {
            multiply_tile(block, first, sums, std::make_index_sequence<kTileRows>());
        } else {
            multiply_tile(block, first, sums, std::make_index_sequence<kShortTileRows>());
        }
    }
}

} // namespace

void multiply_block_avx512(const I16Block &block, BlockSums &sums) { multiply_block(block, sums); }

void multiply_block_avx512(const I7Block &block, BlockSums &sums) { multiply_block(block, sums); }

} // namespace kvseq::kernels
#endif
