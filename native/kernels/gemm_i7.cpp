#include "kernels/gemm_i7.h"

#include "kernels/device.h"
#include "kernels/microkernels.h"

#include <array>
#include <cmath>

namespace kvseq::kernels {
namespace {

void sum_strip_scalar(const CoarseRows &rows, const int8_t *panel, size_t depth, CoarseSums &sums) {
    sums = {};
    for (size_t r = 0; r < kCoarseStrip; ++r) {
        for (size_t k = 0; k < depth; k += 4) {
            const uint8_t *a = rows[r] + k;
            for (size_t n = 0; n < kPanel; ++n) {
                const int8_t *w = panel + k * kPanel + 4 * n;
                sums[r][n] += a[0] * w[0] + a[1] * w[1] + a[2] * w[2] + a[3] * w[3];
            }
        }
    }
}

} // namespace

float quantize_row_i7(const float *from, uint8_t *to, size_t count) {
    float unit = 0;
    vectorized([&, from, to, count] {
        const float largest = largest_magnitude(from, count);
        if (!(largest > 1e-20F && largest < 1e30F)) { // zero, or not a number
            std::fill_n(to, count, 64);
            return;
        }
        unit = largest / kMaxI7;
        const float inverse = 1 / unit;
        for (size_t i = 0; i < count; ++i) {
            to[i] = static_cast<uint8_t>(static_cast<int32_t>(from[i] * inverse + 64.5F));
        }
    });
    return unit;
}

void multiply_i7(Rows<const uint8_t> in, const float *units, size_t rows, const WeightsI7 &weights, const float *scales,
                 Rows<float> out) {
    if (multiply_i7_on_device(in, units, rows, weights, scales, out)) {
        return;
    }
    auto *sum_strip = sum_strip_scalar;
#if KVSEQ_X86
    sum_strip = isa() == Isa::avx512 ? sum_coarse_avx512 : isa() == Isa::avx2 ? sum_coarse_avx2 : sum_strip;
#elif KVSEQ_ARM
    sum_strip = isa() == Isa::neon ? sum_coarse_neon : sum_strip;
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
            for (size_t row = 0; row < rows; row += kCoarseStrip) {
                const auto clamped = [&](size_t r) { return in[std::min(row + r, rows - 1)]; };
                CoarseSums sums;
                sum_strip({clamped(0), clamped(1), clamped(2), clamped(3)}, panel, weights.inputs, sums);
                for (size_t r = 0; r < std::min(kCoarseStrip, rows - row); ++r) {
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

} // namespace kvseq::kernels
