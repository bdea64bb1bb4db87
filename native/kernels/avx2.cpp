// The microkernels for AVX2. A row of a tile is two registers: the left eight outputs, and the right eight.
//
// The multiply-adds are in assembly, because the loops need all 16 registers. From intrinsics, GCC makes copies and
// spills sums to memory, which costs a tenth of the speed.
#include "kernels/microkernels.h"

#if KVSEQ_X86
#include <immintrin.h>

namespace kvseq::kernels {
namespace {

// Puts the same four bytes, which are two 16-bit inputs or four 8-bit ones, in every 32-bit lane.
KVSEQ_AVX2 inline __m256i broadcast_step(const void *inputs) { return _mm256_set1_epi32(load<int32_t>(inputs)); }

// In each 32-bit lane: sums += inputs[0] * weights[0] + inputs[1] * weights[1], of 16-bit factors.
KVSEQ_AVX2 inline void add_i16_products(__m256i &sums, __m256i inputs, __m256i weights) {
    __m256i products;
    asm("vpmaddwd %[inputs], %[weights], %[products]\n\t"
        "vpaddd %[products], %[sums], %[sums]"
        : [sums] "+x"(sums), [products] "=&x"(products)
        : [inputs] "x"(inputs), [weights] "x"(weights));
}

template <size_t NRows>
KVSEQ_AVX2 __attribute__((noinline)) void multiply_i16_rows(Rows<const int16_t> in, const int16_t *panel, size_t depth,
                                                            PanelSums *sums) {
    __m256i left_sums[NRows] = {};
    __m256i right_sums[NRows] = {};
#pragma GCC unroll 2
    for (size_t k = 0; k < depth; k += 2) {
        const auto *weights = reinterpret_cast<const __m256i *>(panel + k * kPanelWidth);
        const __m256i left = _mm256_load_si256(weights);
        const __m256i right = _mm256_load_si256(weights + 1);
#pragma GCC unroll 6
        for (size_t r = 0; r < NRows; ++r) {
            const __m256i inputs = broadcast_step(in[r] + k);
            add_i16_products(left_sums[r], inputs, left);
            add_i16_products(right_sums[r], inputs, right);
        }
    }
#pragma GCC unroll 6
    for (size_t r = 0; r < NRows; ++r) {
        _mm256_store_si256(reinterpret_cast<__m256i *>(sums[r].data()), left_sums[r]);
        _mm256_store_si256(reinterpret_cast<__m256i *>(&sums[r][8]), right_sums[r]);
    }
}

// In each 32-bit lane, adds the eight products of two steps of unsigned inputs and signed weights to `sums`.
//
// vpmaddubsw gives 16-bit sums of two products. Four products are at most 4 * 127 * 63 = 32,004, so the two steps can
// be added in 16 bits. Then one vpmaddwd by `ones` widens both, as it adds neighbouring lanes.
KVSEQ_AVX2 inline void add_i7_products(__m256i &sums, __m256i inputs0, const __m256i &weights0, __m256i inputs1,
                                       const __m256i &weights1, __m256i ones) {
    __m256i products0;
    __m256i products1;
    asm("vpmaddubsw %[weights0], %[inputs0], %[products0]\n\t"
        "vpmaddubsw %[weights1], %[inputs1], %[products1]\n\t"
        "vpaddw %[products1], %[products0], %[products0]\n\t"
        "vpmaddwd %[ones], %[products0], %[products0]\n\t"
        "vpaddd %[products0], %[sums], %[sums]"
        : [sums] "+x"(sums), [products0] "=&x"(products0), [products1] "=&x"(products1)
        : [inputs0] "x"(inputs0), [weights0] "x"(weights0), [inputs1] "x"(inputs1), [weights1] "xm"(weights1),
          [ones] "x"(ones));
}

} // namespace

void microkernel_i16_avx2(const I16Block &tile, PanelSums *sums) {
    // The sums stay in registers only if the number of rows is a constant.
    static constexpr std::array kByRows{multiply_i16_rows<1>, multiply_i16_rows<2>, multiply_i16_rows<3>,
                                        multiply_i16_rows<4>, multiply_i16_rows<5>, multiply_i16_rows<6>};
    static_assert(kByRows.size() == kI16TileRows);
    kByRows[tile.n_rows - 1](tile.in, tile.panels.data, tile.depth, sums);
}

KVSEQ_AVX2 void microkernel_i7_avx2(const I7Block &tile, PanelSums *sums) {
    const auto in = padded_rows<kI7TileRows>(tile.in, tile.n_rows);
    const int8_t *panel = tile.panels.data;
    const __m256i ones = _mm256_set1_epi16(1);
    // The sums are zeroed in a loop, because with `= {}` GCC would clear them in memory first.
    __m256i left_sums[kI7TileRows];
    __m256i right_sums[kI7TileRows];
#pragma GCC unroll 4
    for (size_t r = 0; r < kI7TileRows; ++r) {
        left_sums[r] = _mm256_setzero_si256();
        right_sums[r] = _mm256_setzero_si256();
    }
    for (size_t k = 0; k < tile.depth; k += 8) {
        const auto *weights = reinterpret_cast<const __m256i *>(panel + k * kPanelWidth);
        const __m256i left0 = _mm256_loadu_si256(weights);
        const __m256i right0 = _mm256_loadu_si256(weights + 1);
        const __m256i left1 = _mm256_loadu_si256(weights + 2);
        const __m256i right1 = _mm256_loadu_si256(weights + 3);
#pragma GCC unroll 4
        for (size_t r = 0; r < kI7TileRows; ++r) {
            const __m256i inputs0 = broadcast_step(in[r] + k);
            const __m256i inputs1 = broadcast_step(in[r] + k + 4);
            add_i7_products(left_sums[r], inputs0, left0, inputs1, left1, ones);
            add_i7_products(right_sums[r], inputs0, right0, inputs1, right1, ones);
        }
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < kI7TileRows; ++r) {
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(sums[r].data()), left_sums[r]);
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(&sums[r][8]), right_sums[r]);
    }
}

KVSEQ_AVX2 size_t f16_to_f32_avx2(const uint16_t *from, float *to, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from + i))));
    }
    return i;
}

KVSEQ_AVX2 size_t f32_to_f16_avx2(const float *from, uint16_t *to, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        // Given a NaN, vmaxps returns its second operand.
        const __m256 raised = _mm256_max_ps(_mm256_loadu_ps(from + i), _mm256_set1_ps(-kMaxF16));
        const __m256 clamped = _mm256_min_ps(raised, _mm256_set1_ps(kMaxF16));
        _mm_storeu_si128(reinterpret_cast<__m128i *>(to + i), _mm256_cvtps_ph(clamped, _MM_FROUND_TO_NEAREST_INT));
    }
    return i;
}

} // namespace kvseq::kernels
#endif
