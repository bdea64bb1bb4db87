// The ways of keeping a state that `kvseq measure` compares.
#pragma once

#include "calibrate/context_trial.h"
#include "llama/device.h"
#include "model/identity.h"
#include "model/profiles.h"

#include <functional>

namespace kvseq::calibrate {

// One row of the report.
struct Method {
    std::string name;
    std::function<Score(const Trial &)> score;
    double cost = 0; // for each token of the prefix, besides evaluating the tail
};

class Methods {
  public:
    // Lists llama.cpp's quantized caches, each level, and each lossy level again with the settings' predictor.
    // The settings and the model must outlive this. Throws KVSEQ_ERR_PROFILE if the predictor has no profile.
    Methods(const Settings &settings, const LlamaModel &model, codec::Geometry geometry);
    Methods(const Methods &) = delete;
    Methods &operator=(const Methods &) = delete;

    const std::shared_ptr<GgmlDevice> device; // on which the codec multiplies; null for the CPU
    Profiles profiles;
    ProfilePointer profile; // the model's current one, for the linear predictor; may be null
    std::vector<Method> all;

  private:
    // Scores a trial's state, coded with those parameters.
    using Scorer = std::function<Score(const Trial &, const codec::EncodeParams &)>;

    // How the levels are coded with one predictor.
    struct Variant {
        std::string suffix; // follows the level's name
        ProfilePointer profile;
        Scorer scorer;
        double cost = 0; // as in Method, but paid once for all the levels
    };

    void add_level(Level level, const Variant &variant);
    void add_lossy_levels(const Variant &variant);
    void add_topk_levels();
    void add_draft_levels(const LlamaModel &draft_model);

    const Settings &settings_;
    const LlamaModel &model_;
    const codec::Geometry geometry_;
    const Identity identity_;
    std::optional<LlamaModel> draft_model_;
};

} // namespace kvseq::calibrate
