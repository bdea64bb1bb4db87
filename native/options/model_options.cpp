#include "options/model_options.h"

#include "options/cache_types.h"
#include "options/parse.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr int64_t kMaxContext = 1 << 24;

RopeScaling parse_rope_scaling(const std::string &name) {
    const RopeScaling scaling = rope_scaling_named(name);
    if (scaling == RopeScaling::unspecified || scaling == RopeScaling::long_rope) {
        fail(KVSEQ_ERR_ARGUMENT, "unknown RoPE scaling '", name, "': use none, linear or yarn");
    }
    return scaling;
}

bool set_rope_option(RopeOptions &rope, const std::string &name, const std::string &value) {
    const auto at_least = [&](double min) { return static_cast<float>(parse_number(name, value, min, 1e12)); };
    if (name == "rope-freq-base") {
        rope.freq_base = at_least(0);
    } else if (name == "rope-freq-scale") {
        rope.freq_scale = at_least(0);
    } else if (name == "rope-scale") {
        rope.freq_scale = 1 / at_least(1e-6);
    } else if (name == "rope-scaling") {
        rope.scaling = parse_rope_scaling(value);
    } else if (name == "yarn-ext-factor") {
        rope.yarn_ext_factor = at_least(-1);
    } else if (name == "yarn-attn-factor") {
        rope.yarn_attn_factor = at_least(-1);
    } else if (name == "yarn-beta-fast") {
        rope.yarn_beta_fast = at_least(-1);
    } else if (name == "yarn-beta-slow") {
        rope.yarn_beta_slow = at_least(-1);
    } else if (name == "yarn-orig-ctx") {
        rope.yarn_orig_ctx = parse_integer(name, value, 0, kMaxContext);
    } else {
        return false;
    }
    return true;
}

// Reads "PATH:SCALE". The path may have colons of its own.
Adapter parse_scaled_adapter(const std::string &name, const std::string &value) {
    const size_t colon = value.rfind(':');
    if (colon == std::string::npos) {
        fail(KVSEQ_ERR_ARGUMENT, name, " must be PATH:SCALE, not '", value, "'");
    }
    const double scale = parse_number(name + "'s scale", value.substr(colon + 1), -1e6, 1e6);
    return {parse_path(name, value.substr(0, colon)), static_cast<float>(scale)};
}

// Reads "FIRST:LAST".
std::pair<int, int> parse_layer_range(const std::string &name, const std::string &value) {
    constexpr int64_t kMaxLayer = 4096;
    const size_t colon = value.find(':');
    const std::string last_text = colon == std::string::npos ? "" : value.substr(colon + 1);
    const auto first = static_cast<int>(parse_integer(name, value.substr(0, colon), -1, kMaxLayer));
    const auto last = static_cast<int>(parse_integer(name, last_text, -1, kMaxLayer));
    return {first, last};
}

// Reads "KEY=TYPE:VALUE".
MetadataOverride parse_metadata_override(const std::string &text) {
    constexpr int64_t kMaxExactInteger = int64_t{1} << 53; // integers are parsed as doubles
    const size_t equals = text.find('=');
    const size_t colon = text.find(':', equals);
    if (equals > 0 && colon != std::string::npos) {
        const std::string key = text.substr(0, equals);
        const std::string type = text.substr(equals + 1, colon - equals - 1);
        const std::string value = text.substr(colon + 1);
        if (type == "int") {
            return {key, parse_integer(key, value, -kMaxExactInteger, kMaxExactInteger)};
        }
        if (type == "float") {
            return {key, parse_number(key, value, -HUGE_VAL, HUGE_VAL)};
        }
        if (type == "bool" && (value == "true" || value == "false")) {
            return {key, value == "true"};
        }
        if (type == "str") {
            return {key, value};
        }
    }
    fail(KVSEQ_ERR_ARGUMENT, "override-kv must be KEY=TYPE:VALUE, with int, float, bool or str, not '", text, "'");
}

} // namespace

RopeScaling rope_scaling_named(const std::string &name) {
    if (name == "none") {
        return RopeScaling::none;
    }
    if (name == "linear") {
        return RopeScaling::linear;
    }
    if (name == "yarn") {
        return RopeScaling::yarn;
    }
    if (name == "longrope") {
        return RopeScaling::long_rope;
    }
    return RopeScaling::unspecified;
}

bool ModelOptions::set(const std::string &name, const std::string &value) {
    if (name == "model") {
        path = parse_path(name, value);
    } else if (name == "lora") {
        loras.push_back({parse_path(name, value)});
    } else if (name == "lora-scaled") {
        loras.push_back(parse_scaled_adapter(name, value));
    } else if (name == "control-vector") {
        control_vectors.push_back({parse_path(name, value)});
    } else if (name == "control-vector-scaled") {
        control_vectors.push_back(parse_scaled_adapter(name, value));
    } else if (name == "control-vector-layers") {
        control_vector_layers = parse_layer_range(name, value);
    } else if (name == "override-kv") {
        metadata.push_back(parse_metadata_override(value));
    } else if (name == "override") {
        opaque_overrides.push_back(value);
    } else if (name == "ctx-size") {
        context.n_ctx = parse_integer(name, value, 0, kMaxContext);
    } else if (name == "cache-type-k") {
        context.type_k = parse_cache_type(value);
    } else if (name == "cache-type-v") {
        context.type_v = parse_cache_type(value);
    } else {
        return set_rope_option(context.rope, name, value);
    }
    return true;
}

} // namespace kvseq
