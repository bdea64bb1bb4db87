// The models that a store has entries of, with what calibrating each of them automatically depends on.
#pragma once

#include "base/json.h"
#include "base/progress.h"
#include "cache/resources.h"

namespace kvseq {

// How the last automatic calibration of a model ended. The numbers are stored in the index.
enum class CalibrationResult : uint8_t {
    none,
    succeeded,   // It installed a profile, or found the present one still good.
    unsupported, // kvseq's own forward pass does not compute this model.
    failed,      // No step kept the levels' promises.
};

// All the tries that share one profile.
struct StoredModel {
    Digest profile_key;
    Json identity; // the parts of one of them
    std::string name;
    Path path; // where the model's file was
    bool needs_checkpoints = false;

    std::vector<store::Row> raw_chunks;
    std::vector<store::Row> raw_chunks_to_fit_on; // those that the options allow

    CalibrationResult last_result = CalibrationResult::none;
    double last_result_time = 0; // by the store's clock

    // Whether the model is a transformer that has no adapters or overrides, and keeps all its state in chunks.
    bool is_plain() const;
    void record_result(const store::Store &store, CalibrationResult result) const;
};

std::vector<StoredModel> stored_models(const store::Store &store, AutoCalibrate allowed);

// Says in one sentence which profile a model has, or what it is waiting for.
std::string describe_calibration(const StoredModel &model, const Profiles &profiles, AutoCalibrate allowed);

// Automatic calibration needs about this many raw tokens, of at least three different prompts.
constexpr size_t kTokensToCalibrate = 13500;

struct CalibrationRequest {
    const StoredModel &model;
    Path model_file;
    // True for `kvseq cache compact`, which makes do with half the text, and waits for another process's calibration.
    bool is_last_chance = false;
};

// Fits and installs a profile on a model's raw chunks, if one is due. calibrate/automatic/ has the function.
using Calibrator = std::function<void(CacheResources &, const CalibrationRequest &, Pool &, Progress &)>;

} // namespace kvseq
