// The paper's predictors: another state for the same tokens, which encoder and decoder both have.
#pragma once

#include "codec/common/profile.h"
#include "codec/common/rope.h"

namespace kvseq::codec {

struct SideInformation {
    enum class Kind : uint8_t {
        draft,    // a draft model's KV, which the profile has a map for
        expected, // the model's own expected KV, to which each row leans as far as it is right
    };
    Kind kind = Kind::draft;
    state::Kv kv;
};

// The part of the draft that a stage reads: the one at the same relative depth.
Slice draft_slice(const Geometry &geometry, const Geometry &draft, size_t stage);

// Reads some of the draft's positions, with RoPE undone, as the stage's map takes them.
void quantize_draft_rows(const state::Kv &draft, const Slice &slice, const Rope &rope, const StageModel &model,
                         size_t first, size_t count, Rows<uint8_t> out, float *units);

} // namespace kvseq::codec
