#include "calibrate/adoption.h"

#include "base/log.h"
#include "llama/device.h"
#include "model/profiles.h"

namespace kvseq::calibrate {
namespace {

// A profile that predicts from a draft model is never adopted.
bool is_adoptable(const codec::Profile &profile, const codec::Geometry &geometry) {
    return profile.geometry.resembles(geometry) && profile.draft.layers.empty();
}

ProfilePointer find_installed(const Profiles &profiles, const std::string &model_name,
                              const codec::Geometry &geometry) {
    for (const Path &path : profiles.files()) {
        try {
            ProfilePointer profile = read_profile(path);
            // A fit of its own is worth the time, beside maps of an older version or automatic ones.
            const bool is_best = profile->version == codec::kNewestProfileVersion && !profile->is_private;
            if (is_best && profile->model_name == model_name && is_adoptable(*profile, geometry)) {
                note("adopting ", path.filename().string(),
                     ", made for another form of this model; calibrate again for a fit of its own");
                return profile;
            }
        } catch (const Error &error) {
            warn(error.what());
        }
    }
    return nullptr;
}

} // namespace

ProfilePointer find_profile_to_adopt(const Settings &settings, const ModelFacts &facts, const codec::Geometry &geometry,
                                     const Digest &key) {
    if (!settings.store.profile.empty()) {
        ProfilePointer named = read_profile(settings.store.profile);
        if (!is_adoptable(*named, geometry)) {
            fail(KVSEQ_ERR_PROFILE, "profile ", settings.store.profile.string(), " is for ", named->model_name,
                 ", which has another shape or RoPE");
        }
        return named;
    }

    Profiles profiles(settings.store, GgmlDevice::open(settings.compute));
    const bool asks_for_fit = !settings.calibration.texts.empty() || settings.calibration.n_tokens != 0 ||
                              settings.calibration.seed != 0 || !settings.draft_model.empty();
    if (asks_for_fit || profiles.current({key})) {
        return nullptr;
    }
    return find_installed(profiles, facts.name, geometry);
}

} // namespace kvseq::calibrate
