// What the benchmarks on a real model start from: a text's tokens, and the model's installed profile.
#pragma once

#include "base/text.h"
#include "codec/codec.h"
#include "llama/device.h"
#include "llama/model.h"
#include "model/identity.h"
#include "model/profiles.h"
#include "options/settings.h"

#include <memory>

namespace kvseq::bench {

inline Tokens tokenize_file(const LlamaModel &model, const Path &path, size_t min_tokens) {
    Tokens tokens = model.tokenizer().tokenize(read_text(path));
    if (tokens.size() < min_tokens) {
        fail(KVSEQ_ERR_ARGUMENT, path.string(), " has fewer than ", min_tokens, " tokens");
    }
    return tokens;
}

// The profile that the cache's folder holds for the model.
inline std::shared_ptr<const codec::Profile> installed_profile(const Settings &settings, const LlamaModel &model) {
    Profiles profiles(settings.store, GgmlDevice::open(settings.compute));
    auto profile = profiles.current(Identity::of(settings, model.facts()).profile_keys());
    if (!profile) {
        fail(KVSEQ_ERR_PROFILE, "the model has no profile: run `kvseq calibrate -m MODEL` first");
    }
    return profile;
}

// Codes at the step that calibration chose for a level.
inline codec::EncodeParams calibrated_params(std::shared_ptr<const codec::Profile> profile, Level level) {
    codec::EncodeParams params;
    params.level = level;
    use_profile(params, std::move(profile));
    return params;
}

inline codec::EncodeParams uncalibrated_params(const codec::Geometry &geometry, Level level) {
    codec::EncodeParams params;
    params.level = level;
    params.geometry = geometry;
    return params;
}

} // namespace kvseq::bench
