#include "codec/lossy_v1/coding_model.h"

namespace kvseq::codec::lossy_v1 {

CodingModel CodingModel::read(const Payload &payload, const ProfileSource &profiles) {
    CodingModel model;
    if (payload.method == Method::calibrated) {
        model.profile = profiles(payload.profile_id());
        require_valid(model.profile != nullptr, "a chunk names a profile that is not known");
        model.geometry = model.profile->geometry;
    } else {
        Reader in(payload.basis);
        model.geometry = Geometry::read(in);
    }
    return model;
}

Bytes CodingModel::write_basis() const {
    Writer out;
    if (profile) {
        out.put(profile->id);
    } else {
        geometry.write(out);
    }
    return std::move(out.bytes);
}

} // namespace kvseq::codec::lossy_v1
