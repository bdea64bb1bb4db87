// What a chain's encoder and decoder both know of the model: a profile, or only the cache's geometry.
//
// Frozen: this is part of the stored format.
#pragma once

#include "codec/common/geometry.h"
#include "codec/common/payload.h"
#include "codec/common/profile.h"

#include <memory>

namespace kvseq::codec::lossy {

struct CodingModel {
    std::shared_ptr<const Profile> profile; // null if uncalibrated
    Geometry geometry;

    // Reads the model that a lossy payload's basis names. Throws KVSEQ_ERR_FORMAT, or what `profiles` throws.
    static CodingModel read(const Payload &payload, const ProfileSource &profiles);
    // What a payload stores to name this model.
    Method method() const { return profile ? profile->method() : Method::uncalibrated; }
    Bytes write_basis() const;

    // Without a profile, a stage has no maps and hands no summary to the next.
    const StageModel *maps(size_t stage) const { return profile ? &profile->stages[stage] : nullptr; }
    size_t summary_width() const { return profile ? profile->summary_width() : 0; }
};

} // namespace kvseq::codec::lossy
