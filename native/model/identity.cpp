#include "model/identity.h"

#include "llama/context.h"

namespace kvseq {
namespace {

constexpr uint32_t kContextUnit = 256; // llama.cpp rounds a context up to this

// The model's number under that key, once the overrides are applied. Of several, llama.cpp takes the first.
double overridden(const Settings &settings, const ModelFacts &facts, const char *key, double own) {
    for (const Override &item : settings.metadata) {
        const auto *whole = std::get_if<int64_t>(&item.value);
        const auto *real = std::get_if<double>(&item.value);
        if (item.key == facts.architecture + key && (whole || real)) {
            return whole ? static_cast<double>(*whole) : *real;
        }
    }
    return own;
}

// The RoPE settings that differ from the model's own. A host may ask for those with 0 or -1, or by their values.
// With `as_given`, those of the second kind are included, as they were in the first release.
Json rope_of(const Settings &settings, const ModelFacts &facts, const llama_context_params &params, bool as_given) {
    Json rope = Json::object();
    const auto note = [&](const char *name, auto value, bool is_default) {
        if (!is_default) {
            rope[name] = value;
        }
    };
    const bool knows_own = !as_given && settings.metadata.empty() && settings.overrides.empty();
    // Only some architectures read these keys, so a value is the model's own if it is llama.cpp's and the file's.
    const auto is_own_yarn = [&](float value, float built_in, const char *key, float in_file) {
        return value < 0 || (value == built_in && value == overridden(settings, facts, key, in_file));
    };
    note("base", params.rope_freq_base,
         params.rope_freq_base == 0 || (knows_own && params.rope_freq_base == facts.rope_base));
    note("scale", params.rope_freq_scale,
         params.rope_freq_scale == 0 || (knows_own && params.rope_freq_scale == facts.rope_scale));
    note("scaling", params.rope_scaling_type,
         params.rope_scaling_type == LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED ||
             (knows_own && params.rope_scaling_type == facts.rope_scaling));
    note("yarn_mix", params.yarn_ext_factor, params.yarn_ext_factor < 0);
    note("yarn_attention", params.yarn_attn_factor,
         is_own_yarn(params.yarn_attn_factor, 1, ".rope.scaling.yarn_attn_factor", facts.yarn_attention));
    note("yarn_fast", params.yarn_beta_fast,
         is_own_yarn(params.yarn_beta_fast, 32, ".rope.scaling.yarn_beta_fast", facts.yarn_fast));
    note("yarn_slow", params.yarn_beta_slow,
         is_own_yarn(params.yarn_beta_slow, 1, ".rope.scaling.yarn_beta_slow", facts.yarn_slow));
    note("yarn_context", params.yarn_orig_ctx,
         params.yarn_orig_ctx == 0 || (knows_own && params.yarn_orig_ctx == facts.yarn_context()));
    note("long", true, params.n_ctx <= longest_short_context(settings, facts));
    return rope;
}

// By key, as llama.cpp reads them: the first for each key, and floats in single precision.
Json metadata_of(const Settings &settings) {
    std::map<std::string, Json> values;
    for (const Override &item : settings.metadata) {
        const Json given = std::visit([](const auto &value) { return Json(value); }, item.value);
        values.try_emplace(item.key, given.is_number_float() ? Json(given.get<float>()) : given);
    }
    return values;
}

// The first release hashed each override as its host had spelled it: Python's text, or the server's.
std::vector<std::string> python_spelling(const Settings &settings) {
    std::vector<std::string> texts;
    const Json values = metadata_of(settings);
    for (const auto &entry : values.items()) {
        const auto has_key = [&](const Override &item) { return item.key == entry.key(); };
        const auto &value = std::find_if(settings.metadata.begin(), settings.metadata.end(), has_key)->value;
        std::string text = std::visit([](const auto &any) { return dump(any); }, value);
        if (const auto *flag = std::get_if<bool>(&value)) {
            text = *flag ? "True" : "False";
        } else if (const auto *words = std::get_if<std::string>(&value)) {
            text = "'" + *words + "'";
        }
        texts.push_back("('" + entry.key() + "', " + text + ")");
    }
    return texts;
}

std::vector<std::string> server_spelling(const Settings &settings) {
    std::vector<std::string> texts;
    for (const auto &[key, value] : settings.metadata) {
        const auto *real = std::get_if<double>(&value); // it gave a float's bits
        const std::string text =
            real ? join(load<int64_t>(real)) : std::visit([](const auto &any) { return join(any); }, value);
        texts.push_back(join(key, "=", value.index(), ":", text));
    }
    return texts;
}

// `files` are the parts that name the model's files. The order of the parts is in their name, so it must stay.
Json spell(Json files, const std::vector<std::string> &overrides, const Json &rope, const Settings &settings,
           const llama_context_params &params) {
    Json parts = std::move(files);
    for (const auto *texts : {&settings.overrides, &overrides}) {
        for (const std::string &text : *texts) {
            parts["overrides"].push_back(secure_digest(text).hex());
        }
    }
    if (!rope.empty()) {
        parts["rope"] = rope;
    }
    // The first release could store KV of the short factors as "long", so those entries must not be found.
    if (rope.contains("long")) {
        parts["long_rope_by"] = "n_ctx_seq";
    }
    if (params.type_k != GGML_TYPE_F16) {
        parts["cache_type_k"] = cache_type_name(params.type_k);
    }
    if (params.type_v != GGML_TYPE_F16) {
        parts["cache_type_v"] = cache_type_name(params.type_v);
    }
    if (settings.makes_deltas) { // they are less faithful than their level, so only those who ask may find them
        parts["deltas"] = true;
    }
    if (!settings.space.empty()) {
        parts["namespace"] = secure_digest(settings.space).hex(); // a namespace may be a secret
    }
    return parts;
}

Digest profile_key_of(Json parts, const Digest &draft) {
    parts.erase("namespace");
    parts.erase("deltas");
    parts.erase("long_rope_by");
    if (draft) {
        parts["draft"] = draft.hex();
    }
    return Identity::name_of(parts);
}

} // namespace

Digest FileDigests::of(const store::Store &store, const Path &path, const char *what) {
    return known.count(path) ? known[path] : known[path] = gguf_digest(store, path, what, keep);
}

uint32_t longest_short_context(const Settings &settings, const ModelFacts &facts) {
    if (!facts.has_long_rope) {
        return UINT32_MAX;
    }
    const double trained = overridden(settings, facts, ".context_length", facts.trained_context);
    const double original = overridden(settings, facts, ".rope.scaling.original_context_length",
                                       facts.original_context ? facts.original_context : trained);
    return static_cast<uint32_t>(std::clamp<double>(original, 0, UINT32_MAX)) / kContextUnit * kContextUnit;
}

Identity Identity::of(const Settings &settings, const ModelFacts &facts, FileDigests files) {
    llama_context_params params = params_of(settings);
    if (params.n_ctx == 0) {
        params.n_ctx = static_cast<uint32_t>(overridden(settings, facts, ".context_length", facts.trained_context));
    }
    return {settings, facts, params, files};
}

Identity Identity::for_prompt(Settings settings, const ModelFacts &facts, size_t n_tokens) {
    settings.n_ctx = settings.n_ctx ? settings.n_ctx : static_cast<uint32_t>(n_tokens);
    return of(settings, facts);
}

Identity::Identity(const Settings &settings, const ModelFacts &facts, const llama_context_params &params,
                   FileDigests &files) {
    if (params.attention_type == LLAMA_ATTENTION_TYPE_NON_CAUSAL) {
        fail(KVSEQ_ERR_ARGUMENT, "attention is not causal, so a prefix's KV depends on what follows it");
    }
    const auto digest_of = [&](const Path &path, const char *what) { return files.of(settings.store(), path, what); };
    weights = digest_of(settings.model, "model");
    Json named{{"weights", weights.hex()}};
    for (const Adapter &lora : settings.loras) {
        if (const Digest content = digest_of(lora.path, "LoRA"); lora.scale != 0) {
            named["lora"].push_back({content.hex(), lora.scale});
        }
    }
    for (const Adapter &vector : settings.control_vectors) {
        named["control_vector"].push_back({digest_of(vector.path, "control vector").hex(), vector.scale});
    }
    if (const auto &layers = settings.control_vector_layers;
        layers && (layers->first > 1 || layers->second < static_cast<int>(facts.n_layers))) {
        named["control_vector_layers"] = *layers;
    }
    // The first release did not see such factors, and stored KV of the long ones under the name of the short ones.
    if (facts.has_long_rope_in_later_file && params.n_ctx <= longest_short_context(settings, facts)) {
        named["long_rope_by"] = "n_ctx_seq";
    }
    parts = spell(named, {}, rope_of(settings, facts, params, false), settings, params);
    if (!settings.metadata.empty()) {
        parts["metadata"] = metadata_of(settings);
    }
    for (const auto &overrides : {python_spelling(settings), server_spelling(settings)}) {
        const Json alias = spell(named, overrides, rope_of(settings, facts, params, true), settings, params);
        if (alias != parts && (aliases.empty() || alias != aliases[0])) {
            aliases.push_back(alias);
        }
    }
}

std::vector<Json> Identity::spellings() const {
    std::vector<Json> all = aliases;
    all.push_back(parts);
    return all;
}

Digest Identity::name_of(const Json &parts) { return secure_digest(dump(parts)); }

Digest Identity::profile_key(const Digest &draft) const { return profile_key_of(parts, draft); }

std::vector<Digest> Identity::profile_keys(const Digest &draft) const {
    std::vector<Digest> keys;
    for (const Json &spelling : spellings()) {
        keys.push_back(profile_key_of(spelling, draft));
    }
    return keys;
}

void Identity::follow(const Identity &target) {
    parts["target"] = target.profile_key().hex();
    const std::vector<Digest> keys = target.profile_keys(); // a host gives both the same settings
    for (size_t i = 0; i < aliases.size(); ++i) {
        aliases[i]["target"] = keys[std::min(i, keys.size() - 1)].hex();
    }
}

} // namespace kvseq
