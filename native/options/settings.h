// The options of kvseq.h, parsed. Every front end reads sizes, levels and defaults through here.
#pragma once

#include "store/remote.h"
#include "store/store.h"

#include <llama.h>

#include <variant>

namespace kvseq {

struct Adapter {
    Path path;
    float scale = 1;
};

// One of llama.cpp's --override-kv. The alternatives are in the order of llama_model_kv_override_type.
struct Override {
    std::string key;
    std::variant<int64_t, double, bool, std::string> value;
};

// What llama_context_params has of RoPE. Each default stands for the model's own value.
struct RopeOptions {
    float base = 0, scale = 0;
    llama_rope_scaling_type scaling = LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED;
    float yarn_mix = -1, yarn_attention = -1, yarn_fast = -1, yarn_slow = -1;
    uint32_t yarn_context = 0;
};

// By its name in a GGUF file. Unspecified if there is no such name.
llama_rope_scaling_type rope_scaling_named(const std::string &name);

// The numbers are stored.
enum class Predictor : uint8_t { linear, draft, topk };

struct Settings {
    Path model, draft, directory, profile;
    uint64_t max_bytes = 0;
    Level level = Level::high;
    std::optional<double> kl;
    Predictor predictor = Predictor::linear;
    uint32_t top_k = 4;
    bool reuse_edits = false;
    bool makes_deltas = false;
    bool may_depend = true;  // on a base or a draft; not a prompt that is to be published
    bool is_warming = false; // as in store::Config
    std::shared_ptr<const store::Remote> shared;
    std::optional<double> shared_seconds;
    std::string space; // the namespace
    int n_threads = 0;
    std::vector<Adapter> loras, control_vectors;
    std::optional<std::pair<int, int>> control_vector_layers;
    std::vector<Override> metadata;
    std::vector<std::string> overrides; // of unknown meaning

    uint32_t n_ctx = 0;
    std::optional<int> n_gpu_layers;
    std::optional<bool> flash_attention;
    ggml_type type_k = GGML_TYPE_F16, type_v = GGML_TYPE_F16;
    RopeOptions rope;

    std::vector<Path> texts;
    uint32_t n_tokens = 0;

    // Throws KVSEQ_ERR_ARGUMENT.
    void set(const std::string &name, const std::string &value);

    // For loading the draft model: plain, with an f16 cache.
    Settings of_draft() const;

    // These fall back on the environment, and then on the defaults.
    Path folder() const;
    store::Store store() const;
};

// Empty if the variable is not set.
std::string environment(const char *name);

// "500M", "500MB", "1.5 GiB", "2g". K, M, G and T are powers of 1000, and KiB and so on of 1024.
uint64_t parse_size(const std::string &text);
std::string format_size(double bytes);

// `what` names the setting in the error.
double parse_number(const std::string &what, const std::string &text, double least, double most);
int64_t parse_integer(const std::string &what, const std::string &text, int64_t least, int64_t most);

const char *cache_type_name(int32_t type);

} // namespace kvseq

struct kvseq_options : kvseq::Settings {};
