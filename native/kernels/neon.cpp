// The microkernels for NEON. A register holds the sums of four outputs.
#include "kernels/microkernels.h"

#if KVSEQ_ARM
#include <arm_neon.h>

// Enables the dot products of ARMv8.2 for one function. Isa::neon is chosen only on a CPU that has them.
#if defined(__ARM_FEATURE_DOTPROD)
#define KVSEQ_DOT
#elif defined(__clang__)
#define KVSEQ_DOT __attribute__((target("dotprod")))
#else
#define KVSEQ_DOT __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

namespace kvseq::kernels {

void microkernel_i16_neon(const I16Block &tile, PanelSums *sums) {
    const auto tile_rows = padded_rows<kI16TileRows>(tile.in, tile.n_rows);
    const int16_t *panel = tile.panels.data;
    // This takes eight outputs at a time, since all 16 leave GCC too few registers.
    for (size_t first_output = 0; first_output < kPanelWidth; first_output += 8) {
        // The sums are zeroed in a loop, because with `= {}` GCC would keep them in memory.
        int32x4_t left_sums[kI16TileRows];
        int32x4_t right_sums[kI16TileRows];
#pragma GCC unroll 6
        for (size_t r = 0; r < kI16TileRows; ++r) {
            left_sums[r] = vdupq_n_s32(0);
            right_sums[r] = vdupq_n_s32(0);
        }

        for (size_t k = 0; k < tile.depth; k += 2) {
            // This load separates the weights of input k from those of input k + 1.
            const int16x8x2_t weights = vld2q_s16(panel + k * kPanelWidth + 2 * first_output);
            const int16x8_t weights0 = weights.val[0];
            const int16x8_t weights1 = weights.val[1];
#pragma GCC unroll 6
            for (size_t r = 0; r < kI16TileRows; ++r) {
                const int16x4_t inputs = vreinterpret_s16_s32(vdup_n_s32(load<int32_t>(tile_rows[r] + k)));
                left_sums[r] = vmlal_lane_s16(left_sums[r], vget_low_s16(weights0), inputs, 0);
                left_sums[r] = vmlal_lane_s16(left_sums[r], vget_low_s16(weights1), inputs, 1);
                right_sums[r] = vmlal_high_lane_s16(right_sums[r], weights0, inputs, 0);
                right_sums[r] = vmlal_high_lane_s16(right_sums[r], weights1, inputs, 1);
            }
        }

#pragma GCC unroll 6
        for (size_t r = 0; r < kI16TileRows; ++r) {
            vst1q_s32(&sums[r][first_output], left_sums[r]);
            vst1q_s32(&sums[r][first_output + 4], right_sums[r]);
        }
    }
}

KVSEQ_DOT void microkernel_i7_neon(const I7Block &tile, PanelSums *sums) {
    const auto rows = padded_rows<kI7TileRows>(tile.in, tile.n_rows);
    const int8_t *panel = tile.panels.data;
    constexpr size_t kVectors = kPanelWidth / 4;
    int32x4_t totals[kI7TileRows][kVectors] = {};
    for (size_t k = 0; k < tile.depth; k += 8) {
        // The dot product wants both factors signed. The stored inputs are at most 127, so they can be read that way.
        int8x8_t inputs[kI7TileRows];
#pragma GCC unroll 4
        for (size_t r = 0; r < kI7TileRows; ++r) {
            inputs[r] = vreinterpret_s8_u8(vld1_u8(rows[r] + k));
        }
#pragma GCC unroll 4
        for (size_t v = 0; v < kVectors; ++v) {
            // Four outputs' weights for inputs k to k + 3, and for the four inputs after those.
            const int8x16_t weights0 = vld1q_s8(panel + k * kPanelWidth + 16 * v);
            const int8x16_t weights1 = vld1q_s8(panel + (k + 4) * kPanelWidth + 16 * v);
#pragma GCC unroll 4
            for (size_t r = 0; r < kI7TileRows; ++r) {
                const int32x4_t partial = vdotq_lane_s32(totals[r][v], weights0, inputs[r], 0);
                totals[r][v] = vdotq_lane_s32(partial, weights1, inputs[r], 1);
            }
        }
    }
    // With a memcpy here, GCC would keep the sums in memory throughout.
#pragma GCC unroll 16
    for (size_t i = 0; i < kI7TileRows * kVectors; ++i) {
        const size_t r = i / kVectors;
        const size_t v = i % kVectors;
        vst1q_s32(&sums[r][4 * v], totals[r][v]);
    }
}

size_t f16_to_f32_neon(const uint16_t *from, float *to, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        vst1q_f32(to + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + i))));
    }
    return i;
}

size_t f32_to_f16_neon(const float *from, uint16_t *to, size_t count) {
    const float32x4_t min = vdupq_n_f32(-kMaxF16);
    const float32x4_t max = vdupq_n_f32(kMaxF16);
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        // NEON's maximum would keep a NaN. A comparison turns it into the minimum, as x86 does.
        const float32x4_t value = vld1q_f32(from + i);
        const float32x4_t raised = vbslq_f32(vcgtq_f32(value, min), value, min);
        vst1_u16(to + i, vreinterpret_u16_f16(vcvt_f16_f32(vminq_f32(raised, max))));
    }
    return i;
}

} // namespace kvseq::kernels
#endif
