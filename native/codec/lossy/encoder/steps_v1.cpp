#include "codec/lossy/encoder/steps_v1.h"

#include <algorithm>
#include <array>

namespace kvseq::codec::lossy {
namespace {

// The first release measured its levels with a wider dead zone and less error feedback. Today's rounding gives about
// the same KL with steps that are this much larger.
constexpr float kStepGrowth = 1.06F;

struct LevelScales {
    float high;
    float compact;
};

// Any prefix may be restored alone. In a short one each token draws more attention, and fewer errors
// average out.
constexpr LevelScales kFirstChunkScale{0.66F, 0.8F};
constexpr float kSecondChunkScale = 0.92F;

// Past the length that calibration measures, recall from afar suffers sooner than the calibration
// shows. `high` has the least margin to spare.
constexpr uint32_t kCalibratedLength = 2048;
constexpr LevelScales kLongContextScale{0.7F, 0.87F};

// What follows a prefix attends most to its last tokens, so that the last 8 of 2,048 carry a quarter of the
// KL. Steps therefore shrink towards each likely end, along a ramp. The ramp is a fraction of the tokens since the
// previous end, which keeps its cost near 1%. The fraction is larger before the sequence's first end.
constexpr uint32_t kMaxRampTokens = 128;
constexpr uint32_t kFirstRampDivisor = 4;
constexpr uint32_t kLaterRampDivisor = 16;
struct RampPart {
    uint32_t divisor;   // the part is the last 1 / divisor of the ramp
    uint8_t step_scale; // out of kFullStepScale
};
constexpr std::array<RampPart, 3> kRampParts{{{16, 6}, {4, 9}, {1, 13}}};

// The factor on a profile's step in the chunk that starts at `position`. A step for a KL is scaled as `high`'s is.
float position_scale(const EncodeParams &params, uint32_t position) {
    const bool is_compact = params.level == Level::compact;
    if (position < kChunkTokens) {
        return is_compact ? kFirstChunkScale.compact : kFirstChunkScale.high;
    }
    if (position < 2 * kChunkTokens) {
        return kSecondChunkScale;
    }
    if (position >= kCalibratedLength) {
        return is_compact ? kLongContextScale.compact : kLongContextScale.high;
    }
    return 1;
}

// The step scale of one position, on the ramp towards the next of `ends`.
uint8_t ramp_step_scale(const std::vector<uint32_t> &ends, uint32_t position) {
    const auto next = std::upper_bound(ends.begin(), ends.end(), position);
    if (next == ends.begin() || next == ends.end()) {
        return kFullStepScale;
    }
    const uint32_t next_end = *next;
    const uint32_t previous_end = *std::prev(next);
    const uint32_t divisor = previous_end == 0 ? kFirstRampDivisor : kLaterRampDivisor;
    const uint32_t ramp_tokens = std::min((next_end - previous_end) / divisor, kMaxRampTokens);
    const uint32_t tokens_after = next_end - 1 - position;
    for (const RampPart &part : kRampParts) {
        if (tokens_after * part.divisor < ramp_tokens) {
            return part.step_scale;
        }
    }
    return kFullStepScale;
}

// A chunk's step scales, run-length coded as Payload::step_scales describes.
Bytes ramp_step_scales(const std::vector<uint32_t> &ends, const ChunkRange &chunk) {
    Bytes pairs;
    for (uint32_t row = 0; row < chunk.count; ++row) {
        const uint8_t scale = ramp_step_scale(ends, chunk.begin + row);
        const bool is_last_row = row + 1 == chunk.count;
        const uint8_t next_scale = is_last_row ? kFullStepScale : ramp_step_scale(ends, chunk.begin + row + 1);
        if (scale != next_scale) {
            pairs.push_back(static_cast<uint8_t>(row));
            pairs.push_back(scale);
        }
    }
    return pairs;
}

} // namespace

void shape_steps_v1(const EncodeParams &params, ChunkRange &chunk) {
    chunk.step *= kStepGrowth * position_scale(params, chunk.begin);
    chunk.step_scales = ramp_step_scales(params.ends, chunk);
}

} // namespace kvseq::codec::lossy
