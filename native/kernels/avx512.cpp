// A panel is one register here, so each loop keeps two sets of sums to hide the products' latency.
#include "kernels/microkernels.h"

#if KVSEQ_X86
#include <immintrin.h>

#define KVSEQ_AVX512 __attribute__((target("avx512f,avx512vnni")))

namespace kvseq::kernels {
namespace {

// The rows are a pack, not a loop, and the products are assembly: otherwise GCC keeps the sums in memory.
struct Totals {
    using Lanes = int32_t __attribute__((vector_size(64)));
    Lanes even{}, odd{};
};

template <size_t... Row>
KVSEQ_AVX512 void sum_words(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums,
                            std::index_sequence<Row...>) {
    const auto add = [](Totals::Lanes total, __m512i weights, const int16_t *pair) KVSEQ_AVX512 {
        asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(_mm512_set1_epi32(load<int32_t>(pair))));
        return total;
    };
    const int16_t *const from[]{in[std::min(Row, rows - 1)]...};
    Totals totals[sizeof...(Row)];
    for (size_t k = 0; k < depth; k += 4) {
        const __m512i first = _mm512_loadu_si512(panel + k * kPanel),
                      second = _mm512_loadu_si512(panel + (k + 2) * kPanel);
        ((totals[Row] = {add(totals[Row].even, first, from[Row] + k), add(totals[Row].odd, second, from[Row] + k + 2)}),
         ...);
    }
    (_mm512_storeu_si512(sums[Row].data(), reinterpret_cast<__m512i>(totals[Row].even + totals[Row].odd)), ...);
}

template <size_t... Row>
KVSEQ_AVX512 void sum_bytes(const CoarseRows from, const int8_t *panel, size_t depth, CoarseSums &sums,
                            std::index_sequence<Row...>) {
    const auto add = [](Totals::Lanes total, __m512i weights, const uint8_t *four) KVSEQ_AVX512 {
        asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(_mm512_set1_epi32(load<int32_t>(four))), "v"(weights));
        return total;
    };
    Totals totals[sizeof...(Row)];
    for (size_t k = 0; k < depth; k += 8) {
        const __m512i first = _mm512_loadu_si512(panel + k * kPanel),
                      second = _mm512_loadu_si512(panel + (k + 4) * kPanel);
        ((totals[Row] = {add(totals[Row].even, first, from[Row] + k), add(totals[Row].odd, second, from[Row] + k + 4)}),
         ...);
    }
    (_mm512_storeu_si512(sums[Row].data(), reinterpret_cast<__m512i>(totals[Row].even + totals[Row].odd)), ...);
}

} // namespace

KVSEQ_AVX512 void sum_strip_avx512(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth,
                                   Sums &sums) {
    sum_words(in, rows, panel, depth, sums, std::make_index_sequence<kStrip>());
}

KVSEQ_AVX512 void sum_coarse_avx512(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums) {
    sum_bytes(strip, panel, depth, sums, std::make_index_sequence<kCoarseStrip>());
}

} // namespace kvseq::kernels
#endif
