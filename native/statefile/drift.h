// What a .kvsq file says of the forward pass that decoding it takes. Such a pass rounds differently on another
// build or back end, and the codec's closed loop would carry that into every later layer. So the file has
// samples of what it decoded to when it was made.
#pragma once

#include "codec/common/geometry.h"
#include "options/settings.h"

namespace kvseq {

struct Forward {
    Predictor predictor = Predictor::linear; // at `replay`
    uint32_t top_k = 0;
    Digest key;   // of the identity, less the namespace
    Digest draft; // its weights, or zero
    std::vector<float> samples;
    float usual_error = 0; // their squared distance from the original's

    void take_samples(const codec::Geometry &geometry, const state::Kv &original, const state::Kv &decoded);
    // Whether `decoded` is further from the samples than leaves the level's promise intact.
    bool has_drifted(const codec::Geometry &geometry, const state::Kv &decoded) const;

    Bytes write() const;
    static Forward read(View bytes);
};

} // namespace kvseq
