// The options of kvseq.h, parsed, in groups. Every front end gets its sizes, levels and defaults from here, and each
// layer is passed only the groups that concern it.
#pragma once

#include "base/level.h"
#include "options/model_options.h"
#include "options/store_options.h"

namespace kvseq {

// What the codec predicts from, besides the KV that it has already coded. The numbers are stored.
enum class Predictor : uint8_t {
    linear, // nothing else
    draft,  // a draft model's KV
    topk,   // the expected KV of the likeliest next tokens
};

const char *predictor_name(Predictor predictor);

// How KV is coded, and which entries a prompt may use.
struct CacheOptions {
    Level level = Level::high;
    std::optional<double> kl; // a target in place of the level's
    Predictor predictor = Predictor::linear;
    uint32_t top_k = 4;
    bool reuse_edits = false;
    bool makes_deltas = false;
    bool shares_prefills = false;
    std::string name_space;

    bool set(const std::string &name, const std::string &value);
};

// Where the arithmetic runs. These change the KV by rounding at most, so they are no part of an Identity.
struct ComputeOptions {
    int n_threads = 0; // 0 or less for one on each core
    std::optional<int> n_gpu_layers;
    std::optional<bool> flash_attention;

    bool set(const std::string &name, const std::string &value);
};

// What to calibrate or measure on.
struct CalibrationOptions {
    std::vector<Path> texts;
    uint32_t n_tokens = 0; // 0 for the default
    uint32_t seed = 0;     // of the text that the model writes

    bool set(const std::string &name, const std::string &value);
};

struct Settings {
    StoreOptions store;
    CacheOptions cache;
    ModelOptions model;
    Path draft_model; // may be empty
    ComputeOptions compute;
    CalibrationOptions calibration;

    // Throws KVSEQ_ERR_ARGUMENT for an unknown name or a bad value. The groups' own set() return false for a name
    // that is not theirs.
    void set(const std::string &name, const std::string &value);

    // The settings under which the draft model runs: the same folder and hardware, no adapters, and an f16 cache.
    Settings for_draft_model() const;
};

} // namespace kvseq

struct kvseq_options : kvseq::Settings {};
