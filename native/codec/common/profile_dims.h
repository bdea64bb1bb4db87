// Chooses the sizes of a profile's maps, so that the profile stays small beside its model.
#pragma once

#include "codec/common/geometry.h"

namespace kvseq::codec {

struct ProfileDims {
    uint32_t n_slices = 1;  // as in Geometry
    size_t memory = 0;      // how many values each stage hands to the next, besides its own
    size_t draft_width = 0; // how many values of a draft model's KV each stage reads

    // Which transforms and predictors are fitted. Only the ablation benchmark turns any of them off.
    bool across_layers = true;
    bool rotate = true;
    bool along_sequence = true;

    // The largest maps that fit in the profile of a model with that many weights, or in a `share` of that profile.
    static ProfileDims for_model(Geometry geometry, uint64_t n_weights, size_t draft_width = 0, double share = 1);
    // An upper bound on the size of the profile's file.
    uint64_t profile_bytes(Geometry geometry) const;
};

} // namespace kvseq::codec
