// The settings of an encoder. A decoder needs none of them.
#pragma once

#include "base/level.h"
#include "codec/common/chunk.h"
#include "codec/common/geometry.h"
#include "codec/common/profile.h"
#include "codec/common/side_information.h"

#include <functional>
#include <memory>
#include <vector>

namespace kvseq::codec {

// A switch for each rule of rate control, so that tests and `kvseq-bench rate-rules` can measure what the rule buys.
// Everything else leaves them all on. lossy/encoder/rate_control.cpp has the rules, and the reasons for them.
struct RateRules {
    // Steps.
    bool token_steps = true;          // each row's follows its importance
    bool finer_ends = true;           // the last tokens before each of EncodeParams::ends
    bool finer_short_prefix = true;   // all of a prefix that is much shorter than calibration's
    bool finer_dominant_token = true; // chunks in which one token is frequent

    // Rows that are kept exactly.
    bool exact_first_tokens = true;   // the attention sinks that start every sequence
    bool exact_detected_sinks = true; // the attention sinks that the text brings
    bool exact_repeated_token = true; // chunks that hold little but one token
    bool exact_outliers = true;       // rows that the quantizer cannot represent to within a step

    // Rounding.
    bool dead_zone = true;       // zero takes slightly more than its share of the axis
    bool delta_dead_zone = true; // and much more in a row that is predicted from a reference row
    bool error_feedback = true;  // each position cancels part of the error of its token's earlier positions
    bool tile_means = true;      // the mean error of every 64 rows is coded too

    // Where lossless coding might be the smaller, it is tried too.
    bool lossless_fallback = true;

    // Multiplies every step. The benchmark uses it to compare a rule with spending the same bytes everywhere.
    float step_factor = 1;
};

struct EncodeParams {
    Level level = Level::lossless;
    std::shared_ptr<const Profile> profile; // may be null
    float step = 0;                         // the quantizer's step, with a profile
    Geometry geometry;                      // the cache's heads, without a profile
    // If not null, chunks that align with this near-duplicate are coded as deltas.
    std::shared_ptr<const DeltaReference> base;
    // May be null, and needs a profile. The decoder must be given the same.
    const SideInformation *side_information = nullptr;
    // Rising positions: the first that this save codes, and then each from which the sequence is likely to go on.
    std::vector<uint32_t> ends;
    // Rising positions at which a chunk must end, besides the multiples of kChunkTokens. There are none with `base`.
    std::vector<uint32_t> cuts;
    // Gives the heads of a sliding window's layers. Without it, a window is coded losslessly.
    std::function<Geometry(const state::Shape &)> window_geometry;
    RateRules rate_rules;

    // Whether `kv` would be quantized. A lossy level falls back on lossless coding where it cannot read the state.
    bool is_lossy(const state::Kv &kv) const;
    // The settings for what follows an image or audio. A profile is fitted on text alone, and under M-RoPE it would be
    // applied to keys that were turned back by the wrong position.
    EncodeParams without_profile() const;
};

} // namespace kvseq::codec
