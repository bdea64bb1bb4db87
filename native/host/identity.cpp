#include "host/identity.h"

#include "host/context.h"

namespace kvseq::host {
namespace {

// Hosts spell "the model's own" differently: llama.cpp as 0 or -1, llama-cpp-python as the usual value.
Json rope_of(const ModelFacts &facts, const llama_context_params &params) {
    Json rope = Json::object();
    const auto note = [&](const char *name, auto value, bool is_default) {
        if (!is_default) {
            rope[name] = value;
        }
    };
    note("base", params.rope_freq_base, params.rope_freq_base == 0);
    note("scale", params.rope_freq_scale, params.rope_freq_scale == 0);
    note("scaling", params.rope_scaling_type, params.rope_scaling_type == LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED);
    note("yarn_mix", params.yarn_ext_factor, params.yarn_ext_factor < 0);
    note("yarn_attention", params.yarn_attn_factor,
         params.yarn_attn_factor < 0 || params.yarn_attn_factor == facts.yarn_attention);
    note("yarn_fast", params.yarn_beta_fast, params.yarn_beta_fast < 0 || params.yarn_beta_fast == facts.yarn_fast);
    note("yarn_slow", params.yarn_beta_slow, params.yarn_beta_slow < 0 || params.yarn_beta_slow == facts.yarn_slow);
    note("yarn_context", params.yarn_orig_ctx, params.yarn_orig_ctx == 0);
    note("long", true, facts.long_rope_after == 0 || (params.n_ctx != 0 && params.n_ctx <= facts.long_rope_after));
    return rope;
}

} // namespace

Identity Identity::of(const Settings &settings, const ModelFacts &facts, FileDigests files) {
    return {settings, facts, params_of(settings), files};
}

Identity::Identity(const Settings &settings, const ModelFacts &facts, const llama_context_params &params,
                   FileDigests &files) {
    const auto digest_of = [&](const Path &path, const char *what) {
        return files.count(path) ? files[path] : files[path] = gguf_digest(settings.store(), path, what);
    };
    weights = digest_of(settings.model, "model");
    parts["weights"] = weights.hex();
    for (const Adapter &lora : settings.loras) {
        if (const Digest content = digest_of(lora.path, "LoRA"); lora.scale != 0) {
            parts["lora"].push_back({content.hex(), lora.scale});
        }
    }
    for (const Adapter &vector : settings.control_vectors) {
        parts["control_vector"].push_back({digest_of(vector.path, "control vector").hex(), vector.scale});
    }
    if (const auto &layers = settings.control_vector_layers;
        layers && (layers->first > 1 || layers->second < static_cast<int>(facts.n_layers))) {
        parts["control_vector_layers"] = *layers;
    }
    for (const std::string &text : settings.overrides) {
        parts["overrides"].push_back(secure_digest(text).hex());
    }
    if (const Json rope = rope_of(facts, params); !rope.empty()) {
        parts["rope"] = rope;
    }
    if (params.attention_type == LLAMA_ATTENTION_TYPE_NON_CAUSAL) {
        fail(KVSEQ_ERR_ARGUMENT, "attention is not causal, so a prefix's KV depends on what follows it");
    }
    if (params.type_k != GGML_TYPE_F16) {
        parts["cache_type_k"] = cache_type_name(params.type_k);
    }
    if (params.type_v != GGML_TYPE_F16) {
        parts["cache_type_v"] = cache_type_name(params.type_v);
    }
    if (!settings.space.empty()) {
        parts["namespace"] = secure_digest(settings.space).hex(); // a namespace may be a secret
    }
}

Digest Identity::name_of(const Json &parts) { return secure_digest(dump(parts)); }

Digest Identity::profile_key(const Digest &draft) const {
    Json shared = parts;
    shared.erase("namespace");
    if (draft) {
        shared["draft"] = draft.hex();
    }
    return secure_digest(dump(shared));
}

} // namespace kvseq::host
