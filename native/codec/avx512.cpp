// A panel is one register here, so each loop keeps two sets of sums to hide the products' latency.
#include "codec/strips.h"

#if KVSEQ_X86
#include <immintrin.h>

#define KVSEQ_AVX512 __attribute__((target("avx512f,avx512vnni")))

namespace kvseq::codec {

KVSEQ_AVX512 void sum_strip_avx512(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth,
                                   Sums &sums) {
    __m512i even[kStrip] = {}, odd[kStrip] = {};
    std::array<const int16_t *, kStrip> from{};
    for (size_t r = 0; r < kStrip; ++r) {
        from[r] = in[std::min(r, rows - 1)];
    }
    for (size_t k = 0; k < depth; k += 4) {
        const __m512i first = _mm512_loadu_si512(panel + k * kPanel),
                      second = _mm512_loadu_si512(panel + (k + 2) * kPanel);
#pragma GCC unroll 6
        for (size_t r = 0; r < kStrip; ++r) {
            asm("vpdpwssd %2%{1to16%}, %1, %0"
                : "+v"(even[r])
                : "v"(first), "m"(*reinterpret_cast<const int16_t (*)[2]>(from[r] + k)));
            asm("vpdpwssd %2%{1to16%}, %1, %0"
                : "+v"(odd[r])
                : "v"(second), "m"(*reinterpret_cast<const int16_t (*)[2]>(from[r] + k + 2)));
        }
    }
#pragma GCC unroll 6
    for (size_t r = 0; r < kStrip; ++r) {
        _mm512_storeu_si512(sums[r].data(), _mm512_add_epi32(even[r], odd[r]));
    }
}

KVSEQ_AVX512 void sum_coarse_avx512(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums) {
    const CoarseRows rows = strip;
    __m512i even[kCoarseStrip] = {}, odd[kCoarseStrip] = {};
    for (size_t k = 0; k < depth; k += 8) {
        const __m512i first = _mm512_loadu_si512(panel + k * kPanel),
                      second = _mm512_loadu_si512(panel + (k + 4) * kPanel);
#pragma GCC unroll 4
        for (size_t r = 0; r < kCoarseStrip; ++r) { // as assembly, because GCC would copy the sums around
            asm("vpdpbusd %2, %1, %0" : "+v"(even[r]) : "v"(_mm512_set1_epi32(load<int32_t>(rows[r] + k))), "v"(first));
            asm("vpdpbusd %2, %1, %0"
                : "+v"(odd[r])
                : "v"(_mm512_set1_epi32(load<int32_t>(rows[r] + k + 4))), "v"(second));
        }
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < kCoarseStrip; ++r) {
        _mm512_storeu_si512(sums[r].data(), _mm512_add_epi32(even[r], odd[r]));
    }
}

} // namespace kvseq::codec
#endif
