// The ways of keeping a state that `kvseq measure` compares.
#pragma once

#include "calibrate/trial.h"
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
    Methods(const host::Settings &settings, const host::Model &model, codec::Geometry geometry);
    Methods(const Methods &) = delete;
    Methods &operator=(const Methods &) = delete;

    host::Profiles profiles;
    host::ProfilePointer profile;
    std::vector<Method> all;

  private:
    using Coder = std::function<Score(const Trial &, const codec::Recipe &)>;

    void add_levels(const std::string &suffix, const host::ProfilePointer &with, const Coder &coder, double cost);
    void add_topk();
    void add_draft();

    const host::Settings &settings_;
    const host::Model &model_;
    const codec::Geometry geometry_;
    const host::Identity identity_;
    std::optional<host::Model> draft_;
};

} // namespace kvseq::calibrate
