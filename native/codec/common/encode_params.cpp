#include "codec/common/encode_params.h"

namespace kvseq::codec {

bool EncodeParams::is_lossy(const state::Kv &kv) const {
    if (level == Level::lossless || level == Level::replay) {
        return false;
    }
    if (profile) {
        return step > 0 && profile->geometry.fits(kv);
    }
    // The uncalibrated steps are only known to be safe for a cache that adds no error of its own.
    return kv.shape.is_unquantized() && geometry.fits(kv);
}

EncodeParams EncodeParams::without_profile() const {
    EncodeParams params = *this;
    if (profile && step == 0) { // Calibration found that only lossless coding meets the level.
        params.level = Level::lossless;
    }
    params.profile = nullptr;
    params.base = nullptr;
    params.side_information = nullptr;
    return params;
}

} // namespace kvseq::codec
