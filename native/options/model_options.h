// Which model computes the KV, and with what settings. The KV depends on all of these, so they all go into an Identity.
#pragma once

#include "base/files.h"

#include <ggml.h>

#include <variant>

namespace kvseq {

// A LoRA or a control vector.
struct Adapter {
    Path path;
    float scale = 1;
};

// One of llama.cpp's --override-kv. The alternatives are in the order of llama_model_kv_override_type.
struct MetadataOverride {
    std::string key;
    std::variant<int64_t, double, bool, std::string> value;
};

// The numbers are those of llama_rope_scaling_type, and are stored in identities.
enum class RopeScaling : int32_t { unspecified = -1, none = 0, linear = 1, yarn = 2, long_rope = 3 };

// Takes the name that a GGUF file uses. Returns `unspecified` for any other.
RopeScaling rope_scaling_named(const std::string &name);

// The RoPE fields of llama_context_params. As there, each default stands for the model's own value.
struct RopeOptions {
    float freq_base = 0;
    float freq_scale = 0;
    RopeScaling scaling = RopeScaling::unspecified;
    float yarn_ext_factor = -1;
    float yarn_attn_factor = -1;
    float yarn_beta_fast = -1;
    float yarn_beta_slow = -1;
    uint32_t yarn_orig_ctx = 0;
};

// The fields of llama_context_params that the KV depends on.
struct ContextOptions {
    uint32_t n_ctx = 0; // of one sequence; 0 stands for the trained context
    ggml_type type_k = GGML_TYPE_F16;
    ggml_type type_v = GGML_TYPE_F16;
    RopeOptions rope;
    bool is_causal = true;
};

struct ModelOptions {
    Path path;
    std::vector<Adapter> loras;
    std::vector<Adapter> control_vectors;
    std::optional<std::pair<int, int>> control_vector_layers; // the first and the last
    std::vector<MetadataOverride> metadata;
    std::vector<std::string> opaque_overrides; // a host's words for further changes, whose meaning kvseq does not know
    ContextOptions context;

    // Returns false if `name` is none of these options. Throws KVSEQ_ERR_ARGUMENT for a bad value.
    bool set(const std::string &name, const std::string &value);
};

} // namespace kvseq
