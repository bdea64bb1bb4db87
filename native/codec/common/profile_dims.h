// Chooses the sizes of a profile's maps, so that the profile stays small beside its model, and decoding quick.
#pragma once

#include "codec/common/geometry.h"

namespace kvseq::codec {

struct ProfileDims {
    size_t joint = 0;             // the root mean square, over the layers, of how many values are joint
    size_t memory = 0;            // how many values each stage hands to the next, besides its own
    size_t draft_width = 0;       // how many values of a draft model's KV each stage reads
    bool predicts_direct = false; // whether the direct values are predicted from the joint ones

    // Which transforms and predictors are fitted. Only the ablation benchmark turns any of them off.
    bool across_layers = true;
    bool rotate = true;
    bool along_sequence = true;

    // The most values that any one layer may have joint.
    size_t max_joint() const { return 2 * joint; }

    // The largest maps for a model with that many weights, or for a `share` of its profile.
    static ProfileDims for_model(const Geometry &geometry, uint64_t n_weights, size_t draft_width = 0,
                                 double share = 1);
    // An upper bound on the size of the profile's file.
    uint64_t profile_bytes(const Geometry &geometry) const;
};

} // namespace kvseq::codec
