// How large a profile's maps are.
#pragma once

#include "codec/common/geometry.h"

namespace kvseq::codec {

struct ProfileDims {
    uint32_t n_slices = 1;
    size_t memory = 0; // values that each stage hands on besides its own

    size_t draft_width = 0; // values that each stage reads of a draft model
    // The ablation benchmark turns these off.
    bool across_layers = true, rotate = true, along_sequence = true;

    // The most that fits in a profile for a model of that many weights, or in a `share` of one.
    static ProfileDims for_model(Geometry geometry, uint64_t n_weights, size_t draft_width = 0, double share = 1);
    // No less than the file's size.
    uint64_t profile_bytes(Geometry geometry) const;
};

} // namespace kvseq::codec
