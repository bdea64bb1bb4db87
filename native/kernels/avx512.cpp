// The microkernels for AVX-512 with VNNI, whose one instruction multiplies a step of inputs and adds to the sums.
//
// GCC keeps the sums in memory if the rows are a loop or the multiply-adds are intrinsics. So the rows are a parameter
// pack, where `(statement, ...)` repeats the statement for each Row, and the multiply-adds are in assembly.
#include "kernels/microkernels.h"

#if KVSEQ_X86
#include <immintrin.h>
#include <utility>

#define KVSEQ_AVX512 __attribute__((target("avx512f,avx512vnni")))

namespace kvseq::kernels {
namespace {

// One register holds the sums of a whole panel.
using SumVector = int32_t __attribute__((vector_size(kPanelWidth * sizeof(int32_t))));

// Even and odd steps have sums of their own, so that a multiply-add need not wait for the one before it.
struct RowSums {
    SumVector even{};
    SumVector odd{};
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

template <class Input, class Weight, size_t NRows, size_t... Row>
KVSEQ_AVX512 inline void multiply_tile(const std::array<const Input *, NRows> rows, const Weight *panel, size_t depth,
                                       std::array<PanelSums, NRows> &out, std::index_sequence<Row...>) {
    constexpr size_t kStep = sizeof(int32_t) / sizeof(Input);
    RowSums sums[NRows];
    for (size_t k = 0; k < depth; k += 2 * kStep) {
        const __m512i even_weights = _mm512_loadu_si512(panel + k * kPanelWidth);
        const __m512i odd_weights = _mm512_loadu_si512(panel + (k + kStep) * kPanelWidth);
        ((sums[Row] = {add_step(sums[Row].even, even_weights, rows[Row] + k),
                       add_step(sums[Row].odd, odd_weights, rows[Row] + k + kStep)}),
         ...);
    }
    (_mm512_storeu_si512(out[Row].data(), reinterpret_cast<__m512i>(sums[Row].even + sums[Row].odd)), ...);
}

// Fills up a short tile by repeating its last row.
template <size_t... Row>
std::array<const int16_t *, sizeof...(Row)> padded_rows(Rows<const int16_t> in, size_t rows,
                                                        std::index_sequence<Row...>) {
    return {in[std::min(Row, rows - 1)]...};
}

} // namespace

KVSEQ_AVX512 void microkernel_i16_avx512(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth,
                                         I16Tile &sums) {
    constexpr auto kRows = std::make_index_sequence<kI16TileRows>();
    multiply_tile(padded_rows(in, rows, kRows), panel, depth, sums, kRows);
}

KVSEQ_AVX512 void microkernel_i7_avx512(const I7Rows &rows, const int8_t *panel, size_t depth, I7Tile &sums) {
    multiply_tile(rows, panel, depth, sums, std::make_index_sequence<kI7TileRows>());
}

} // namespace kvseq::kernels
#endif
