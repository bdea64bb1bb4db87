#include "options/settings.h"

#include "options/parse.h"

namespace kvseq {
namespace {

Predictor parse_predictor(const std::string &name) {
    for (const Predictor predictor : {Predictor::linear, Predictor::draft, Predictor::topk}) {
        if (name == predictor_name(predictor)) {
            return predictor;
        }
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown predictor '", name, "': use linear, draft or topk");
}

int parse_gpu_layers(const std::string &name, const std::string &value) {
    constexpr int kAllLayers = -1;
    if (value == "all" || value == "auto") {
        return kAllLayers;
    }
    return static_cast<int>(parse_integer(name, value, kAllLayers, INT32_MAX));
}

} // namespace

const char *predictor_name(Predictor predictor) {
    switch (predictor) {
    case Predictor::draft:
        return "draft";
    case Predictor::topk:
        return "topk";
    case Predictor::linear:
        break;
    }
    return "linear";
}

bool CacheOptions::set(const std::string &name, const std::string &value) {
    if (name == "level") {
        level = parse_level(value);
    } else if (name == "kl") {
        kl = parse_number(name, value, 0, 10);
    } else if (name == "predictor") {
        predictor = parse_predictor(value);
    } else if (name == "top-k") {
        top_k = parse_integer(name, value, 1, 255);
    } else if (name == "reuse-edits") {
        reuse_edits = parse_switch(name, value).value_or(false);
    } else if (name == "deltas") {
        makes_deltas = parse_switch(name, value).value_or(false);
    } else if (name == "share-prefills") {
        shares_prefills = parse_switch(name, value).value_or(false);
    } else if (name == "namespace") {
        name_space = value;
    } else {
        return false;
    }
    return true;
}

bool ComputeOptions::set(const std::string &name, const std::string &value) {
    if (name == "threads") {
        n_threads = static_cast<int>(parse_integer(name, value, -1, 1024));
    } else if (name == "n-gpu-layers") {
        n_gpu_layers = parse_gpu_layers(name, value);
    } else if (name == "flash-attn") {
        flash_attention = parse_switch(name, value);
    } else {
        return false;
    }
    return true;
}

bool CalibrationOptions::set(const std::string &name, const std::string &value) {
    if (name == "text") {
        texts.push_back(parse_path(name, value));
    } else if (name == "tokens") {
        n_tokens = parse_integer(name, value, 1, 1 << 24);
    } else if (name == "text-seed") {
        seed = parse_integer(name, value, 0, INT32_MAX);
    } else {
        return false;
    }
    return true;
}

void Settings::set(const std::string &name, const std::string &value) {
    if (name == "model-draft") {
        draft_model = parse_path(name, value);
        return;
    }
    const bool is_known = store.set(name, value) || cache.set(name, value) || model.set(name, value) ||
                          compute.set(name, value) || calibration.set(name, value);
    if (!is_known) {
        fail(KVSEQ_ERR_ARGUMENT, "unknown option '", name, "'");
    }
}

Settings Settings::for_draft_model() const {
    if (draft_model.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "this needs the draft model: give it with -md");
    }
    Settings settings;
    settings.model.path = draft_model;
    settings.store.directory = store.directory;
    settings.store.max_bytes = store.max_bytes;
    settings.store.max_raw_bytes = store.max_raw_bytes;
    settings.compute = compute;
    return settings;
}

} // namespace kvseq
