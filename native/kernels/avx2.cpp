#include "kernels/microkernels.h"

#if KVSEQ_X86
#include <immintrin.h>

namespace kvseq::kernels {
namespace {

// The loop below needs all 16 registers. From intrinsics GCC makes copies and a spill, which cost a tenth.
KVSEQ_AVX2 inline void add_products(__m256i &sums, __m256i a, __m256i b) {
    __m256i products;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
}

template <size_t N>
KVSEQ_AVX2 __attribute__((noinline)) void sum_rows_avx2(Rows<const int16_t> in, const int16_t *panel, size_t depth,
                                                        Sums &sums) {
    __m256i low[N] = {}, high[N] = {};
#pragma GCC unroll 2
    for (size_t k = 0; k < depth; k += 2) {
        const auto *weights = reinterpret_cast<const __m256i *>(panel + k * kPanel);
        const __m256i first = _mm256_load_si256(weights), second = _mm256_load_si256(weights + 1);
#pragma GCC unroll 6
        for (size_t r = 0; r < N; ++r) {
            const __m256i pair = _mm256_set1_epi32(load<int32_t>(in[r] + k));
            add_products(low[r], pair, first);
            add_products(high[r], pair, second);
        }
    }
#pragma GCC unroll 6
    for (size_t r = 0; r < N; ++r) {
        _mm256_store_si256(reinterpret_cast<__m256i *>(sums[r].data()), low[r]);
        _mm256_store_si256(reinterpret_cast<__m256i *>(&sums[r][8]), high[r]);
    }
}

// Four products of 127 by 63 fit in 16 bits, so two byte multiplies share one widening. As assembly,
// because the loop needs every register and GCC would spill the sums.
KVSEQ_AVX2 inline void add_byte_products(__m256i &sums, __m256i a0, const __m256i &w0, __m256i a1, const __m256i &w1,
                                         __m256i ones) {
    __m256i first, second;
    asm("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\tvpmaddwd %7, %1, %1\n\tvpaddd %1, %0, "
        "%0"
        : "+x"(sums), "=&x"(first), "=&x"(second)
        : "x"(a0), "x"(w0), "x"(a1), "xm"(w1), "x"(ones));
}

} // namespace

void sum_strip_avx2(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums) {
    static constexpr std::array kByRows{sum_rows_avx2<1>, sum_rows_avx2<2>, sum_rows_avx2<3>,
                                        sum_rows_avx2<4>, sum_rows_avx2<5>, sum_rows_avx2<6>};
    kByRows[rows - 1](in, panel, depth, sums);
}

KVSEQ_AVX2 size_t halves_to_floats_avx2(const uint16_t *from, float *to, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from + i))));
    }
    return i;
}

KVSEQ_AVX2 size_t floats_to_halves_avx2(const float *from, uint16_t *to, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const __m256 floored = _mm256_max_ps(_mm256_loadu_ps(from + i), _mm256_set1_ps(-kLargestHalf));
        const __m256 finite = _mm256_min_ps(floored, _mm256_set1_ps(kLargestHalf));
        _mm_storeu_si128(reinterpret_cast<__m128i *>(to + i), _mm256_cvtps_ph(finite, _MM_FROUND_TO_NEAREST_INT));
    }
    return i;
}

KVSEQ_AVX2 void sum_coarse_avx2(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums) {
    const CoarseRows rows = strip;
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i low[kCoarseStrip] = {}, high[kCoarseStrip] = {};
    for (size_t k = 0; k < depth; k += 8) {
        const auto *weights = reinterpret_cast<const __m256i *>(panel + k * kPanel);
        const __m256i w0 = _mm256_loadu_si256(weights), w1 = _mm256_loadu_si256(weights + 1);
        const __m256i w2 = _mm256_loadu_si256(weights + 2), w3 = _mm256_loadu_si256(weights + 3);
#pragma GCC unroll 4
        for (size_t r = 0; r < kCoarseStrip; ++r) {
            const __m256i a0 = _mm256_set1_epi32(load<int32_t>(rows[r] + k)),
                          a1 = _mm256_set1_epi32(load<int32_t>(rows[r] + k + 4));
            add_byte_products(low[r], a0, w0, a1, w2, ones);
            add_byte_products(high[r], a0, w1, a1, w3, ones);
        }
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < kCoarseStrip; ++r) {
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(sums[r].data()), low[r]);
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(&sums[r][8]), high[r]);
    }
}

} // namespace kvseq::kernels
#endif
