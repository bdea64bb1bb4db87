#include "codec/coarse.h"

#include "base/cpu.h"

#include <array>
#include <cmath>

#if KVSEQ_X86
#include <immintrin.h>
#endif

namespace kvseq::codec {
namespace {

constexpr size_t kPanel = 16, kStrip = 4;

using Strip = std::array<const uint8_t *, kStrip>;
using Sums = std::array<std::array<int32_t, kPanel>, kStrip>;

void sum_strip_scalar(const Strip &rows, const int8_t *panel, size_t depth, Sums &sums) {
    sums = {};
    for (size_t r = 0; r < kStrip; ++r) {
        for (size_t k = 0; k < depth; k += 4) {
            const uint8_t *a = rows[r] + k;
            for (size_t n = 0; n < kPanel; ++n) {
                const int8_t *w = panel + k * kPanel + 4 * n;
                sums[r][n] += a[0] * w[0] + a[1] * w[1] + a[2] * w[2] + a[3] * w[3];
            }
        }
    }
}

#if KVSEQ_X86

// Four products of 127 by 63 fit in 16 bits, so two byte multiplies share one widening. As assembly,
// because the loop needs every register and GCC would spill the sums.
KVSEQ_AVX2 inline void add_products(__m256i &sums, __m256i a0, const __m256i &w0, __m256i a1, const __m256i &w1,
                                    __m256i ones) {
    __m256i first, second;
    asm("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\tvpmaddwd %7, %1, %1\n\tvpaddd %1, %0, "
        "%0"
        : "+x"(sums), "=&x"(first), "=&x"(second)
        : "x"(a0), "x"(w0), "x"(a1), "xm"(w1), "x"(ones));
}

KVSEQ_AVX2 __attribute__((noinline)) void sum_strip_avx2(const Strip &strip, const int8_t *panel, size_t depth,
                                                         Sums &sums) {
    const Strip rows = strip;
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i low[kStrip] = {}, high[kStrip] = {};
    for (size_t k = 0; k < depth; k += 8) {
        const auto *weights = reinterpret_cast<const __m256i *>(panel + k * kPanel);
        const __m256i w0 = _mm256_loadu_si256(weights), w1 = _mm256_loadu_si256(weights + 1);
        const __m256i w2 = _mm256_loadu_si256(weights + 2), w3 = _mm256_loadu_si256(weights + 3);
#pragma GCC unroll 4
        for (size_t r = 0; r < kStrip; ++r) {
            const __m256i a0 = _mm256_set1_epi32(load<int32_t>(rows[r] + k)),
                          a1 = _mm256_set1_epi32(load<int32_t>(rows[r] + k + 4));
            add_products(low[r], a0, w0, a1, w2, ones);
            add_products(high[r], a0, w1, a1, w3, ones);
        }
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < kStrip; ++r) {
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(sums[r].data()), low[r]);
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(&sums[r][8]), high[r]);
    }
}

#endif

} // namespace

float coarsen_row(const float *from, uint8_t *to, size_t count) {
    float unit = 0;
    vectorized([&, from, to, count] {
        const float largest = largest_magnitude(from, count);
        if (!(largest > 1e-20F && largest < 1e30F)) { // zero, or not a number
            std::fill_n(to, count, 64);
            return;
        }
        unit = largest / kCoarseLimit;
        const float inverse = 1 / unit;
        for (size_t i = 0; i < count; ++i) {
            to[i] = static_cast<uint8_t>(static_cast<int32_t>(from[i] * inverse + 64.5F));
        }
    });
    return unit;
}

void multiply_coarse(Rows<const uint8_t> in, const float *units, size_t rows, const CoarseWeights &weights,
                     const float *scales, Rows<float> out) {
    auto *sum_strip = sum_strip_scalar;
#if KVSEQ_X86
    sum_strip = isa() == Isa::avx2 ? sum_strip_avx2 : sum_strip;
#endif
    vectorized([=] {
        for (size_t first = 0; first < weights.outputs; first += kPanel) {
            const int8_t *panel = weights.packed + first * weights.inputs;
            std::array<int32_t, 4 * kPanel> parts{};
            for (size_t at = 0; at < weights.inputs * kPanel; at += parts.size()) {
#pragma GCC unroll 1
                for (size_t i = 0; i < parts.size(); ++i) {
                    parts[i] += panel[at + i];
                }
            }
            std::array<int32_t, kPanel> excess{}; // what storing each value plus 64 adds
            for (size_t n = 0; n < kPanel; ++n) {
                excess[n] = 64 * (parts[4 * n] + parts[4 * n + 1] + parts[4 * n + 2] + parts[4 * n + 3]);
            }
            for (size_t row = 0; row < rows; row += kStrip) {
                const auto clamped = [&](size_t r) { return in[std::min(row + r, rows - 1)]; };
                Sums sums;
                sum_strip({clamped(0), clamped(1), clamped(2), clamped(3)}, panel, weights.inputs, sums);
                for (size_t r = 0; r < std::min(kStrip, rows - row); ++r) {
                    float *__restrict to = out[row + r] + first;
                    const float unit = units[row + r];
#pragma GCC unroll 1
                    for (size_t n = 0; n < kPanel; ++n) {
                        to[n] = static_cast<float>(sums[r][n] - excess[n]) * (unit * scales[first + n]);
                    }
                }
            }
        }
    });
}

} // namespace kvseq::codec
