// The .kvsq files that take a forward pass to decode: those at `replay`, which hold only tokens, and those coded with
// the draft or topk predictor.
#pragma once

#include "codec/container.h"
#include "model/identity.h"
#include "model/profiles.h"

namespace kvseq {

// A state that has an attention cache, and what is known of its model.
struct StateToPack {
    View bytes;
    const state::Parsed &parsed;
    const ModelFacts &facts;
    const Identity &identity;
};

// A state says what its cache types are, so the user need not.
Settings with_cache_types_of(const state::Shape &shape, Settings settings);

// Keeps the state losslessly, with a note, if its tokens would not give it again.
Bytes pack_for_replay(const Settings &settings, const StateToPack &input, const codec::EncodeParams &params, Pool &pool,
                      const ReleaseInput &release);
Bytes pack_with_predictor(const Settings &settings, const StateToPack &input, codec::EncodeParams params,
                          Profiles &profiles, Pool &pool);

// If this build's predictor has drifted from the one that made the file, this replays the tokens instead.
Buffer<uint8_t> unpack_with_forward_pass(const Settings &given, const codec::Container &container, Profiles &profiles,
                                         Pool &pool);

} // namespace kvseq
