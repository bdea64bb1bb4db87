#include "kernels/microkernels.h"

#if KVSEQ_ARM
#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
#define KVSEQ_DOT
#elif defined(__clang__)
#define KVSEQ_DOT __attribute__((target("dotprod")))
#else
#define KVSEQ_DOT __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

namespace kvseq::kernels {

// Half a panel at a time, since the whole of one leaves GCC too few registers.
void sum_strip_neon(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums) {
    for (size_t half = 0; half < kPanel; half += 8) {
        int32x4_t low[kStrip], high[kStrip];
        const int16_t *from[kStrip];
#pragma GCC unroll 6
        for (size_t r = 0; r < kStrip; ++r) { // with `= {}`, GCC would keep the sums in memory
            low[r] = high[r] = vdupq_n_s32(0);
            from[r] = in[std::min(r, rows - 1)];
        }
        for (size_t k = 0; k < depth; k += 2) {
            const int16x8x2_t weights = vld2q_s16(panel + k * kPanel + 2 * half);
            const int16x8_t first = weights.val[0], second = weights.val[1];
#pragma GCC unroll 6
            for (size_t r = 0; r < kStrip; ++r) {
                const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(load<int32_t>(from[r] + k)));
                low[r] =
                    vmlal_lane_s16(vmlal_lane_s16(low[r], vget_low_s16(first), pair, 0), vget_low_s16(second), pair, 1);
                high[r] = vmlal_high_lane_s16(vmlal_high_lane_s16(high[r], first, pair, 0), second, pair, 1);
            }
        }
#pragma GCC unroll 6
        for (size_t r = 0; r < kStrip; ++r) {
            vst1q_s32(&sums[r][half], low[r]);
            vst1q_s32(&sums[r][half + 4], high[r]);
        }
    }
}

// The rows' bytes are at most 127, so they can count as signed.
KVSEQ_DOT void sum_coarse_neon(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums) {
    int32x4_t total[kCoarseStrip][4] = {};
    for (size_t k = 0; k < depth; k += 8) {
        int8x8_t inputs[kCoarseStrip];
#pragma GCC unroll 4
        for (size_t r = 0; r < kCoarseStrip; ++r) {
            inputs[r] = vreinterpret_s8_u8(vld1_u8(strip[r] + k));
        }
#pragma GCC unroll 4
        for (size_t n = 0; n < 4; ++n) {
            const int8x16_t first = vld1q_s8(panel + k * kPanel + 16 * n),
                            second = vld1q_s8(panel + (k + 4) * kPanel + 16 * n);
#pragma GCC unroll 4
            for (size_t r = 0; r < kCoarseStrip; ++r) {
                total[r][n] = vdotq_lane_s32(vdotq_lane_s32(total[r][n], first, inputs[r], 0), second, inputs[r], 1);
            }
        }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < 4 * kCoarseStrip; ++i) { // with a memcpy, GCC would keep the sums in memory throughout
        vst1q_s32(&sums[i / 4][i % 4 * 4], total[i / 4][i % 4]);
    }
}

size_t halves_to_floats_neon(const uint16_t *from, float *to, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        vst1q_f32(to + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + i))));
    }
    return i;
}

size_t floats_to_halves_neon(const float *from, uint16_t *to, size_t count) {
    const float32x4_t least = vdupq_n_f32(-kLargestHalf), most = vdupq_n_f32(kLargestHalf);
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        const float32x4_t value = vld1q_f32(from + i);
        const float32x4_t floored = vbslq_f32(vcgtq_f32(value, least), value, least); // NaN too, as on x86
        vst1_u16(to + i, vreinterpret_u16_f16(vcvt_f16_f32(vminq_f32(floored, most))));
    }
    return i;
}

} // namespace kvseq::kernels
#endif
