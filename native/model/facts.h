// What kvseq reads of a model from its GGUF metadata, without loading it.
#pragma once

#include "options/model_options.h"
#include "state/kv.h"

namespace kvseq {

// The RoPE settings that llama.cpp takes from the file wherever a context sets none.
struct RopeDefaults {
    float freq_base = 0; // 0 if the model derives it from other values
    float freq_scale = 1;
    RopeScaling scaling = RopeScaling::linear;
    float yarn_attn_factor = 1;
    float yarn_beta_fast = 32;
    float yarn_beta_slow = 1;
};

struct ModelFacts {
    std::string name;
    std::string architecture;
    uint32_t n_layers = 0;
    uint32_t n_heads = 0;
    uint32_t n_kv_heads = 0;
    uint32_t head_k = 0; // channels in one head of K
    uint32_t head_v = 0;
    // A transformer that is known to keep one KV cache of the shape above, so that any other state is an error.
    bool is_plain_transformer = false;
    bool has_values = true;         // false for MLA, which keeps keys alone
    bool has_window = false;        // whether the file names a sliding window, which llama.cpp may still ignore
    bool reads_cell_tokens = false; // whether it hashes n-grams of the tokens that its cache's cells name

    // Radians per position, for each pair of K's channels that RoPE turns. They only steer the codec's prediction, so
    // wrong ones cost bytes and never fidelity.
    std::vector<float> frequencies;
    // The same two for the layers with a sliding window.
    uint32_t window_head_k = 0;
    std::vector<float> window_frequencies;

    RopeDefaults rope;
    uint32_t trained_context = 0;
    uint32_t original_context = 0; // before the context was extended; 0 if the file does not say
    // With LongRoPE, contexts that are longer than the original one rotate by other factors.
    bool has_long_rope = false;
    bool has_long_rope_in_later_file = false; // of a split model

    // `rope_options` are the context's, which change the frequencies. Throws KVSEQ_ERR_MODEL.
    static ModelFacts read(const Path &path, const RopeOptions &rope_options);
    static ModelFacts read(const ModelOptions &model) { return read(model.path, model.context.rope); }

    uint32_t yarn_orig_ctx() const { return original_context != 0 ? original_context : trained_context; }
    // Whether a plain transformer with these facts has a cache of that shape.
    bool fits(const state::Shape &shape) const;
};

} // namespace kvseq
