#include "model/facts.h"

#include "model/ggml_types.h"
#include "model/gguf_file.h"
#include "model/model_files.h"
#include "model/rope_frequencies.h"

#include <algorithm>
#include <array>

namespace kvseq {
namespace {

// Reads the keys that start with a model's architecture, such as "llama.block_count".
class ArchitectureKeys {
  public:
    ArchitectureKeys(const GgufFile &file, std::string architecture) : file_(file), prefix_(std::move(architecture)) {}

    bool has(const char *key) const { return file_.has(prefix_ + key); }
    std::string text(const char *key) const { return file_.text(prefix_ + key); }
    float real(const char *key, double otherwise) const {
        return static_cast<float>(file_.number(prefix_ + key, otherwise));
    }
    // A number of layers, heads or channels. Returns 0 for one that no real model has.
    uint32_t count(const char *key, uint32_t otherwise = 0) const {
        constexpr double kMaxCount = 1 << 20;
        const double value = file_.number(prefix_ + key, otherwise);
        return value >= 0 && value <= kMaxCount ? static_cast<uint32_t>(value) : 0;
    }
    // A number of tokens.
    uint32_t length(const char *key) const {
        return static_cast<uint32_t>(std::clamp<double>(file_.number(prefix_ + key), 0, UINT32_MAX));
    }
    bool varies_by_layer(const char *key) const { return !file_.integers(prefix_ + key).empty(); }

  private:
    const GgufFile &file_;
    const std::string prefix_;
};

RopeDefaults read_rope_defaults(const ArchitectureKeys &keys, const std::string &architecture) {
    RopeDefaults rope;
    const bool derives_base = keys.real(".rope.scaling.alpha", 0) > 0;
    if (!derives_base) {
        rope.freq_base = keys.real(".rope.freq_base", kDefaultRopeBase);
    }
    const float factor = keys.real(".rope.scaling.factor", keys.real(".rope.scale_linear", 0));
    if (factor != 0) {
        rope.freq_scale = 1 / factor;
    }
    if (const std::string scaling = keys.text(".rope.scaling.type"); !scaling.empty()) {
        rope.scaling = rope_scaling_named(scaling);
    }
    if (architecture == "grok") {
        rope.yarn_beta_fast = 8; // llama.cpp's default for it
    }
    rope.yarn_attn_factor = keys.real(".rope.scaling.yarn_attn_factor", rope.yarn_attn_factor);
    rope.yarn_beta_fast = keys.real(".rope.scaling.yarn_beta_fast", rope.yarn_beta_fast);
    rope.yarn_beta_slow = keys.real(".rope.scaling.yarn_beta_slow", rope.yarn_beta_slow);
    return rope;
}

bool has_one_uniform_cache(const ArchitectureKeys &keys, const std::string &architecture) {
    static constexpr std::array kKnown{"llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "gpt2", "gemma", "granite"};
    const bool is_known = std::find(kKnown.begin(), kKnown.end(), architecture) != kKnown.end();
    return is_known && keys.count(".attention.sliding_window") == 0 &&
           !keys.varies_by_layer(".attention.head_count_kv") && keys.count(".nextn_predict_layers") == 0;
}

} // namespace

ModelFacts ModelFacts::read(const Path &path, const RopeOptions &rope_options) {
    require_gguf(path);
    std::vector<GgufFile> files;
    for (const Path &part : model_files(path)) {
        files.emplace_back(part, KVSEQ_ERR_MODEL);
    }
    const GgufFile &first = files.front(); // the only one with metadata

    ModelFacts facts;
    facts.architecture = first.text("general.architecture");
    facts.name = first.has("general.name") ? first.text("general.name") : path.stem().string();
    const ArchitectureKeys keys(first, facts.architecture);
    facts.n_layers = keys.count(".block_count");
    if (facts.n_layers == 0) {
        fail(KVSEQ_ERR_MODEL, path.string(), " is a GGUF file, but not a language model");
    }

    facts.n_heads = keys.count(".attention.head_count");
    facts.n_kv_heads = keys.count(".attention.head_count_kv", facts.n_heads);
    const uint32_t default_head = facts.n_heads == 0 ? 0 : keys.count(".embedding_length") / facts.n_heads;
    facts.head_k = keys.count(".attention.key_length", default_head);
    facts.head_v = keys.count(".attention.value_length", default_head);
    facts.window_head_k = keys.count(".attention.key_length_swa", facts.head_k);
    facts.has_values = keys.count(".attention.key_length_mla") == 0;
    facts.has_window = keys.count(".attention.sliding_window") != 0;
    facts.reads_cell_tokens = keys.count(".ple.ngram_size") != 0 || keys.has(".engram.token_map");
    facts.is_plain_transformer = default_head != 0 && has_one_uniform_cache(keys, facts.architecture);

    facts.rope = read_rope_defaults(keys, facts.architecture);
    facts.trained_context = keys.length(".context_length");
    facts.original_context = keys.length(".rope.scaling.original_context_length");
    const auto has_long_factors = [](const GgufFile &file) { return file.tensor(kLongRopeFactors).has_value(); };
    facts.has_long_rope = std::any_of(files.begin(), files.end(), has_long_factors);
    facts.has_long_rope_in_later_file = facts.has_long_rope && !has_long_factors(first);
    facts.frequencies = rope_frequencies(files, facts, rope_options);
    facts.window_frequencies = window_rope_frequencies(first, facts);
    return facts;
}

bool ModelFacts::fits(const state::Shape &shape) const {
    if (shape.n_layers() != n_layers) {
        return false;
    }
    for (size_t layer = 0; layer < n_layers; ++layer) {
        const size_t width_k = values_per_row(shape.tensors[layer]);
        const size_t width_v = values_per_row(shape.tensors[n_layers + layer]);
        if (width_k != size_t{n_kv_heads} * head_k || width_v != size_t{n_kv_heads} * head_v) {
            return false;
        }
    }
    return true;
}

} // namespace kvseq
