// What a .kvsq file says of the forward pass that it takes to decode it.
//
// Such a pass rounds differently on another build or back end, and the codec's closed loop would carry that into every
// later layer. So the file has samples of what it decoded to when it was made, by which such drift is noticed.
#pragma once

#include "codec/common/geometry.h"
#include "options/settings.h"

namespace kvseq {

struct ForwardInfo {
    Predictor predictor = Predictor::linear; // `linear` at the `replay` level, where the pass makes all of the KV
    uint32_t top_k = 0;
    Digest profile_key;   // of the identity that the pass must have
    Digest draft_weights; // zero if no draft model takes part
    std::vector<float> samples;
    float coding_error = 0; // the squared distance of the samples from the original state's

    void take_samples(const codec::Geometry &geometry, const state::Kv &original, const state::Kv &decoded);
    // Whether `decoded` is so far from the samples that the level's promise may not hold.
    bool has_drifted(const codec::Geometry &geometry, const state::Kv &decoded) const;

    Bytes write() const;
    // Throws KVSEQ_ERR_FORMAT.
    static ForwardInfo read(View bytes);
};

} // namespace kvseq
