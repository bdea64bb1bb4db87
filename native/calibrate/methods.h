// The ways of keeping a state that `kvseq measure` compares.
#pragma once

#include "calibrate/trial.h"
#include "llama/device.h"
#include "model/identity.h"
#include "model/profiles.h"

namespace kvseq::calibrate {

// A row of the report: its name, and how to score it on one window.
struct Method {
    std::string name;
    std::function<Score(const Trial &)> score;
    double cost = 0; // beyond the trial, in prefills of the window
};

class Methods {
  public:
    // llama.cpp's quantized caches, each level, and each lossy level with the settings' predictor.
    Methods(const Settings &settings, const LlamaModel &model, codec::Geometry geometry);
    Methods(const Methods &) = delete;
    Methods &operator=(const Methods &) = delete;

    const std::shared_ptr<GgmlDevice> device; // null for the CPU
    Profiles profiles;
    ProfilePointer profile;
    std::vector<Method> all;

  private:
    using Coder = std::function<Score(const Trial &, const codec::EncodeParams &)>;

    void add_levels(const std::string &suffix, const ProfilePointer &with, const Coder &coder, double cost);
    void add_topk();
    void add_draft();

    const Settings &settings_;
    const LlamaModel &model_;
    const codec::Geometry geometry_;
    const Identity identity_;
    std::optional<LlamaModel> draft_;
};

} // namespace kvseq::calibrate
