// An identity's name is the digest of its parts as JSON. So the keys, their order and the form of each value are
// stored, and none of them can change.
#include "model/identity.h"

#include "model/override_spellings.h"
#include "options/cache_types.h"

namespace kvseq {
namespace {

// The model's number under a key of its architecture, after any override. Of several, llama.cpp takes the first.
double after_overrides(const ModelOptions &model, const ModelFacts &facts, const char *key, double in_file) {
    for (const MetadataOverride &item : model.metadata) {
        if (item.key != facts.architecture + key) {
            continue;
        }
        if (const auto *integer = std::get_if<int64_t>(&item.value)) {
            return static_cast<double>(*integer);
        }
        if (const auto *real = std::get_if<double>(&item.value)) {
            return *real;
        }
    }
    return in_file;
}

bool uses_long_rope_factors(const ModelOptions &model, const ModelFacts &facts) {
    uint32_t n_ctx = model.context.n_ctx;
    if (n_ctx == 0) {
        n_ctx = static_cast<uint32_t>(after_overrides(model, facts, ".context_length", facts.trained_context));
    }
    return n_ctx > max_short_rope_context(model, facts);
}

// A host may ask for the model's own RoPE settings with 0 or -1, or by giving their values. The first release took
// the second way for a change.
enum class OwnValues : uint8_t { omitted, included };

// The RoPE settings that differ from the model's own.
Json rope_parts(const ModelOptions &model, const ModelFacts &facts, OwnValues own_values) {
    const RopeOptions &given = model.context.rope;
    const RopeDefaults built_in;
    // With any override, the file no longer says what the model's own values are.
    const bool omits_own = own_values == OwnValues::omitted && model.metadata.empty() && model.opaque_overrides.empty();
    // Only some architectures read these keys, so a value is the model's own only if llama.cpp and the file agree.
    const auto is_own_yarn_value = [&](float value, float of_llama_cpp, const char *key, float in_file) {
        return value < 0 || (value == of_llama_cpp && value == after_overrides(model, facts, key, in_file));
    };

    Json parts = Json::object();
    if (given.freq_base != 0 && !(omits_own && given.freq_base == facts.rope.freq_base)) {
        parts["base"] = given.freq_base;
    }
    if (given.freq_scale != 0 && !(omits_own && given.freq_scale == facts.rope.freq_scale)) {
        parts["scale"] = given.freq_scale;
    }
    if (given.scaling != RopeScaling::unspecified && !(omits_own && given.scaling == facts.rope.scaling)) {
        parts["scaling"] = given.scaling;
    }
    if (const bool is_unset = given.yarn_ext_factor < 0; !is_unset) {
        parts["yarn_mix"] = given.yarn_ext_factor;
    }
    if (!is_own_yarn_value(given.yarn_attn_factor, built_in.yarn_attn_factor, ".rope.scaling.yarn_attn_factor",
                           facts.rope.yarn_attn_factor)) {
        parts["yarn_attention"] = given.yarn_attn_factor;
    }
    if (!is_own_yarn_value(given.yarn_beta_fast, built_in.yarn_beta_fast, ".rope.scaling.yarn_beta_fast",
                           facts.rope.yarn_beta_fast)) {
        parts["yarn_fast"] = given.yarn_beta_fast;
    }
    if (!is_own_yarn_value(given.yarn_beta_slow, built_in.yarn_beta_slow, ".rope.scaling.yarn_beta_slow",
                           facts.rope.yarn_beta_slow)) {
        parts["yarn_slow"] = given.yarn_beta_slow;
    }
    if (given.yarn_orig_ctx != 0 && !(omits_own && given.yarn_orig_ctx == facts.yarn_orig_ctx())) {
        parts["yarn_context"] = given.yarn_orig_ctx;
    }
    if (uses_long_rope_factors(model, facts)) {
        parts["long"] = true;
    }
    return parts;
}

// The parts that name the weights and the adapters.
Json file_parts(const ModelOptions &model, const ModelFacts &facts, FileDigests &files) {
    Json parts{{"weights", files.of(model.path).hex()}};
    for (const Adapter &lora : model.loras) {
        const Digest content = files.of(lora.path, "LoRA");
        if (lora.scale != 0) {
            parts["lora"].push_back({content.hex(), lora.scale});
        }
    }
    for (const Adapter &vector : model.control_vectors) {
        parts["control_vector"].push_back({files.of(vector.path, "control vector").hex(), vector.scale});
    }
    if (model.control_vector_layers) {
        const auto [first, last] = *model.control_vector_layers;
        const bool covers_all_layers = first <= 1 && last >= static_cast<int>(facts.n_layers);
        if (!covers_all_layers) {
            parts["control_vector_layers"] = *model.control_vector_layers;
        }
    }
    // The first release did not see factors in a later file, and stored KV of the long ones under the short ones'
    // name. This part keeps those entries from being found.
    if (facts.has_long_rope_in_later_file && !uses_long_rope_factors(model, facts)) {
        parts["long_rope_by"] = "n_ctx_seq";
    }
    return parts;
}

// Adds to file_parts() all the others but "metadata". `spelled_overrides` stand in for that one in an alias.
Json add_setting_parts(Json parts, const ModelOptions &model, const CacheOptions &cache, const Json &rope,
                       const std::vector<std::string> &spelled_overrides = {}) {
    for (const std::string &text : model.opaque_overrides) {
        parts["overrides"].push_back(secure_digest(text).hex());
    }
    for (const std::string &text : spelled_overrides) {
        parts["overrides"].push_back(secure_digest(text).hex());
    }
    if (!rope.empty()) {
        parts["rope"] = rope;
    }
    // The first release could store KV of the short factors as "long". This part keeps those entries from being found.
    if (rope.contains("long")) {
        parts["long_rope_by"] = "n_ctx_seq";
    }
    if (model.context.type_k != GGML_TYPE_F16) {
        parts["cache_type_k"] = cache_type_name(model.context.type_k);
    }
    if (model.context.type_v != GGML_TYPE_F16) {
        parts["cache_type_v"] = cache_type_name(model.context.type_v);
    }
    // Deltas are less faithful than their level, so only those who ask for them may find them.
    if (cache.makes_deltas) {
        parts["deltas"] = true;
    }
    // A namespace may be a secret.
    if (!cache.name_space.empty()) {
        parts["namespace"] = secure_digest(cache.name_space).hex();
    }
    return parts;
}

} // namespace

uint32_t max_short_rope_context(const ModelOptions &model, const ModelFacts &facts) {
    constexpr uint32_t kContextUnit = 256; // llama.cpp rounds a context up to this
    if (!facts.has_long_rope) {
        return UINT32_MAX;
    }
    const double trained = after_overrides(model, facts, ".context_length", facts.trained_context);
    const double in_file = facts.original_context != 0 ? facts.original_context : trained;
    const double original = after_overrides(model, facts, ".rope.scaling.original_context_length", in_file);
    return static_cast<uint32_t>(std::clamp<double>(original, 0, UINT32_MAX)) / kContextUnit * kContextUnit;
}

Identity::Identity(const ModelOptions &model, const CacheOptions &cache, const ModelFacts &facts, FileDigests &files) {
    if (!model.context.is_causal) {
        fail(KVSEQ_ERR_ARGUMENT, "attention is not causal, so a prefix's KV depends on what follows it");
    }
    weights = files.of(model.path);
    const Json of_files = file_parts(model, facts, files);
    parts = add_setting_parts(of_files, model, cache, rope_parts(model, facts, OwnValues::omitted));
    if (!model.metadata.empty()) {
        parts["metadata"] = canonical_overrides(model.metadata);
    }

    const Json rope_as_given = rope_parts(model, facts, OwnValues::included);
    for (const auto &spelled :
         {overrides_as_python_spelled(model.metadata), overrides_as_server_spelled(model.metadata)}) {
        const Json alias = add_setting_parts(of_files, model, cache, rope_as_given, spelled);
        if (alias != parts && std::find(aliases.begin(), aliases.end(), alias) == aliases.end()) {
            aliases.push_back(alias);
        }
    }
}

Identity Identity::of(const Settings &settings, const ModelFacts &facts) {
    FileDigests files(settings.store.open());
    return {settings.model, settings.cache, facts, files};
}

std::vector<Json> Identity::spellings() const {
    std::vector<Json> all = aliases;
    all.push_back(parts);
    return all;
}

void Identity::depend_on(const Identity &target) {
    parts["target"] = target.profile_key().hex();
    // A host gives both models the same settings, so their aliases are in the same order.
    const std::vector<Digest> target_keys = target.profile_keys();
    for (size_t i = 0; i < aliases.size(); ++i) {
        aliases[i]["target"] = target_keys[std::min(i, target_keys.size() - 1)].hex();
    }
}

Identity Identity::approximate() const {
    Identity marked = *this;
    marked.parts["approximate"] = true;
    for (Json &alias : marked.aliases) {
        alias["approximate"] = true;
    }
    return marked;
}

Digest Identity::name_of(const Json &parts) { return secure_digest(dump(parts)); }

Digest Identity::profile_key_of(Json parts, const Digest &draft_weights) {
    parts.erase("namespace");
    parts.erase("deltas");
    parts.erase("approximate");
    parts.erase("long_rope_by");
    if (draft_weights) {
        parts["draft"] = draft_weights.hex();
    }
    return name_of(parts);
}

Digest Identity::profile_key(const Digest &draft_weights) const { return profile_key_of(parts, draft_weights); }

std::vector<Digest> Identity::profile_keys(const Digest &draft_weights) const {
    std::vector<Digest> keys;
    for (const Json &spelling : spellings()) {
        keys.push_back(profile_key_of(spelling, draft_weights));
    }
    return keys;
}

} // namespace kvseq
