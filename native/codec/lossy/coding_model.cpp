#include "codec/lossy/coding_model.h"

namespace kvseq::codec::lossy {

CodingModel CodingModel::read(const Payload &payload, const ProfileSource &profiles) {
    CodingModel model;
    if (uses_profile(payload.method)) {
        model.profile = profiles(payload.profile_id());
        require_valid(model.profile != nullptr, "a chunk names a profile that is not known");
        require_valid(model.profile->method() == payload.method, "a chunk names a profile of another version");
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

} // namespace kvseq::codec::lossy
