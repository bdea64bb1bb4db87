// Side information: another KV cache for the same tokens, which both the encoder and the decoder have, and predict
// from. docs/paper.md describes the two predictors that use it.
#pragma once

#include "base/rows.h"
#include "codec/common/geometry.h"
#include "codec/common/profile.h"
#include "codec/common/rope.h"
#include "state/kv.h"

namespace kvseq::codec {

struct SideInformation {
    enum class Kind : uint8_t {
        draft,    // a draft model's KV, which the profile has a map for
        expected, // the model's own KV, averaged over its likeliest tokens, which each row's prediction is blended with
    };
    Kind kind = Kind::draft;
    state::Kv kv;
};

// Throws KVSEQ_ERR_FORMAT unless the side information is what the profile needs, and covers positions [begin, end).
// Either pointer may be null.
void check_side_information(const SideInformation *side_information, const Profile *profile, size_t begin, size_t end);

// The heads of the draft model that a stage is predicted from: those at the same relative depth.
Slice draft_slice(const Geometry &geometry, const Geometry &draft_geometry, size_t stage);

// Prepares positions [first, first + count) of a draft model's KV as inputs for StageModel::draft_mix. RoPE is undone,
// each channel is normalized, and each row is rounded to 7 bits, with the value of one unit left in `units`.
void quantize_draft_rows(const state::Kv &draft_kv, const Slice &slice, const Rope &rope, const StageModel &model,
                         size_t first, size_t count, Rows<uint8_t> out, float *units);

} // namespace kvseq::codec
