#include "options/settings.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>

namespace kvseq {
namespace {

constexpr std::array<std::pair<const char *, ggml_type>, 9> kCacheTypes{{{"f32", GGML_TYPE_F32},
                                                                         {"f16", GGML_TYPE_F16},
                                                                         {"bf16", GGML_TYPE_BF16},
                                                                         {"q8_0", GGML_TYPE_Q8_0},
                                                                         {"q4_0", GGML_TYPE_Q4_0},
                                                                         {"q4_1", GGML_TYPE_Q4_1},
                                                                         {"iq4_nl", GGML_TYPE_IQ4_NL},
                                                                         {"q5_0", GGML_TYPE_Q5_0},
                                                                         {"q5_1", GGML_TYPE_Q5_1}}};

std::optional<double> to_number(const std::string &text) {
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    double value = 0;
    return in >> value && in.eof() ? std::optional(value) : std::nullopt;
}

ggml_type parse_cache_type(const std::string &name) {
    std::string known;
    for (const auto &[spelling, type] : kCacheTypes) {
        if (name == spelling) {
            return type;
        }
        known += join(known.empty() ? "" : ", ", spelling);
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown cache type '", name, "': use ", known);
}

llama_rope_scaling_type parse_rope_scaling(const std::string &name) {
    const llama_rope_scaling_type type = rope_scaling_named(name);
    if (type == LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED || type == LLAMA_ROPE_SCALING_TYPE_LONGROPE) {
        fail(KVSEQ_ERR_ARGUMENT, "unknown RoPE scaling '", name, "': use none, linear or yarn");
    }
    return type;
}

void set_rope_option(RopeOptions &rope, const std::string &name, const std::string &value) {
    const auto at_least = [&](double least) { return static_cast<float>(parse_number(name, value, least, 1e12)); };
    if (name == "rope-freq-base") {
        rope.base = at_least(0);
    } else if (name == "rope-freq-scale") {
        rope.scale = at_least(0);
    } else if (name == "rope-scale") {
        rope.scale = 1 / at_least(1e-6);
    } else if (name == "rope-scaling") {
        rope.scaling = parse_rope_scaling(value);
    } else if (name == "yarn-ext-factor") {
        rope.yarn_mix = at_least(-1);
    } else if (name == "yarn-attn-factor") {
        rope.yarn_attention = at_least(-1);
    } else if (name == "yarn-beta-fast") {
        rope.yarn_fast = at_least(-1);
    } else if (name == "yarn-beta-slow") {
        rope.yarn_slow = at_least(-1);
    } else if (name == "yarn-orig-ctx") {
        rope.yarn_context = parse_integer(name, value, 0, 1 << 24);
    } else {
        fail(KVSEQ_ERR_ARGUMENT, "unknown option '", name, "'");
    }
}

uint64_t parse_cap(const std::string &text) {
    constexpr uint64_t kEmptyStoreKiB = 40, kOneEntryKiB = 100;
    const uint64_t bytes = parse_size(text);
    if (bytes < kEmptyStoreKiB * 1024) {
        fail(KVSEQ_ERR_ARGUMENT, "a cap of '", text, "' is less than the store's index alone; the least that works is ",
             kOneEntryKiB, " KiB");
    }
    return bytes;
}

std::optional<bool> parse_switch(const std::string &name, const std::string &value) {
    if (value == "on" || value == "1" || value == "true") {
        return true;
    }
    if (value == "off" || value == "0" || value == "false") {
        return false;
    }
    if (value != "auto") {
        fail(KVSEQ_ERR_ARGUMENT, name, " must be on, off or auto, not '", value, "'");
    }
    return std::nullopt;
}

Predictor parse_predictor(const std::string &name) {
    if (name != "linear" && name != "draft" && name != "topk") {
        fail(KVSEQ_ERR_ARGUMENT, "unknown predictor '", name, "': use linear, draft or topk");
    }
    return name == "linear" ? Predictor::linear : name == "draft" ? Predictor::draft : Predictor::topk;
}

Path parse_path(const std::string &name, const std::string &value) {
    if (value.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, name, " is an empty path");
    }
    return value;
}

Adapter parse_scaled(const std::string &name, const std::string &value) {
    const size_t colon = value.rfind(':');
    if (colon == std::string::npos) {
        fail(KVSEQ_ERR_ARGUMENT, name, " must be PATH:SCALE, not '", value, "'");
    }
    const double scale = parse_number(name + "'s scale", value.substr(colon + 1), -1e6, 1e6);
    return {parse_path(name, value.substr(0, colon)), static_cast<float>(scale)};
}

Override parse_override(const std::string &text) {
    constexpr int64_t kMostExact = int64_t{1} << 53;
    const size_t equals = text.find('='), colon = text.find(':', equals);
    if (equals > 0 && colon != std::string::npos) {
        const std::string key = text.substr(0, equals), value = text.substr(colon + 1);
        const std::string type = text.substr(equals + 1, colon - equals - 1);
        if (type == "int") {
            return {key, parse_integer(key, value, -kMostExact, kMostExact)};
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

llama_rope_scaling_type rope_scaling_named(const std::string &name) {
    static const std::map<std::string, llama_rope_scaling_type> kTypes{{"none", LLAMA_ROPE_SCALING_TYPE_NONE},
                                                                       {"linear", LLAMA_ROPE_SCALING_TYPE_LINEAR},
                                                                       {"yarn", LLAMA_ROPE_SCALING_TYPE_YARN},
                                                                       {"longrope", LLAMA_ROPE_SCALING_TYPE_LONGROPE}};
    const auto found = kTypes.find(name);
    return found == kTypes.end() ? LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED : found->second;
}

std::string environment(const char *name) {
    const char *value = std::getenv(name);
    return value ? value : "";
}

double parse_number(const std::string &what, const std::string &text, double least, double most) {
    const auto value = to_number(text);
    if (!value || *value < least || *value > most) {
        fail(KVSEQ_ERR_ARGUMENT, what, " must be a number from ", least, " to ", most, ", not '", text, "'");
    }
    return *value;
}

int64_t parse_integer(const std::string &what, const std::string &text, int64_t least, int64_t most) {
    const auto value = to_number(text);
    if (!value || *value != std::floor(*value) || *value < static_cast<double>(least) ||
        *value > static_cast<double>(most)) {
        fail(KVSEQ_ERR_ARGUMENT, what, " must be a whole number from ", least, " to ", most, ", not '", text, "'");
    }
    return static_cast<int64_t>(*value);
}

uint64_t parse_size(const std::string &text) {
    const size_t first = std::min(text.find_first_not_of(' '), text.size());
    const size_t last = std::min(text.find_first_not_of("0123456789.", first), text.size());
    const auto number = to_number(text.substr(first, last - first));
    std::string unit;
    for (const char c : text.substr(last)) {
        if (c != ' ') {
            unit += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
        }
    }
    double factor = unit.empty() || unit == "b" ? 1 : 0;
    for (int power = 1; power <= 4; ++power) {
        const std::string prefix(1, "kmgt"[power - 1]);
        if (unit == prefix || unit == prefix + "b") {
            factor = std::pow(1000, power);
        } else if (unit == prefix + "i" || unit == prefix + "ib") {
            factor = std::pow(1024, power);
        }
    }
    if (!number || *number * factor < 1 || *number * factor > 1e18) {
        fail(KVSEQ_ERR_ARGUMENT, "'", text, "' is not a size: write one above zero, such as 500M, 20G or 1.5 GiB");
    }
    return std::llround(*number * factor);
}

std::string format_size(double bytes) {
    static constexpr std::array kUnits{" B", " kB", " MB", " GB", " TB"};
    size_t unit = 0;
    for (; std::abs(bytes) >= 999.95 && unit + 1 < kUnits.size(); ++unit) {
        bytes /= 1000;
    }
    return join(std::fixed, std::setprecision(unit ? 1 : 0), bytes, kUnits[unit]);
}

const char *cache_type_name(int32_t type) {
    const auto *found =
        std::find_if(kCacheTypes.begin(), kCacheTypes.end(), [&](auto known) { return known.second == type; });
    return found == kCacheTypes.end() ? "other" : found->first;
}

void Settings::set(const std::string &name, const std::string &value) {
    if (name == "model") {
        model = parse_path(name, value);
    } else if (name == "model-draft") {
        draft = parse_path(name, value);
    } else if (name == "predictor") {
        predictor = parse_predictor(value);
    } else if (name == "top-k") {
        top_k = parse_integer(name, value, 1, 255);
    } else if (name == "reuse-edits") {
        reuse_edits = parse_switch(name, value).value_or(false);
    } else if (name == "deltas") {
        makes_deltas = parse_switch(name, value).value_or(false);
    } else if (name == "control-vector-layers") {
        const size_t colon = std::min(value.find(':'), value.size());
        control_vector_layers = {parse_integer(name, value.substr(0, colon), -1, 4096),
                                 parse_integer(name, value.substr(std::min(colon + 1, value.size())), -1, 4096)};
    } else if (name == "directory") {
        directory = parse_path(name, value);
    } else if (name == "shared") {
        if (value.find("://") != std::string::npos) {
            fail(KVSEQ_ERR_ARGUMENT, "shared takes a folder here; for a URL, use `python -m pykvseq push` or `pull`");
        }
        shared = store::remote_folder(parse_path(name, value));
    } else if (name == "shared-timeout") {
        shared_seconds = parse_number(name, value, 0.001, 1e6);
    } else if (name == "profile") {
        profile = parse_path(name, value);
    } else if (name == "max-size") {
        max_bytes = parse_cap(value);
    } else if (name == "level") {
        level = parse_level(value);
    } else if (name == "kl") {
        kl = parse_number(name, value, 0, 10);
    } else if (name == "namespace") {
        space = value;
    } else if (name == "threads") {
        n_threads = static_cast<int>(parse_integer(name, value, -1, 1024));
    } else if (name == "lora" || name == "control-vector") {
        (name == "lora" ? loras : control_vectors).push_back({parse_path(name, value)});
    } else if (name == "lora-scaled" || name == "control-vector-scaled") {
        (name == "lora-scaled" ? loras : control_vectors).push_back(parse_scaled(name, value));
    } else if (name == "override-kv") {
        metadata.push_back(parse_override(value));
    } else if (name == "override") {
        overrides.push_back(value);
    } else if (name == "ctx-size") {
        n_ctx = parse_integer(name, value, 0, 1 << 24);
    } else if (name == "n-gpu-layers") {
        n_gpu_layers =
            value == "all" || value == "auto" ? -1 : static_cast<int>(parse_integer(name, value, -1, INT32_MAX));
    } else if (name == "flash-attn") {
        flash_attention = parse_switch(name, value);
    } else if (name == "cache-type-k" || name == "cache-type-v") {
        (name == "cache-type-k" ? type_k : type_v) = parse_cache_type(value);
    } else if (name.rfind("rope-", 0) == 0 || name.rfind("yarn-", 0) == 0) {
        set_rope_option(rope, name, value);
    } else if (name == "text") {
        texts.push_back(parse_path(name, value));
    } else if (name == "tokens") {
        n_tokens = parse_integer(name, value, 1, 1 << 24);
    } else {
        fail(KVSEQ_ERR_ARGUMENT, "unknown option '", name, "'");
    }
}

Settings Settings::of_draft() const {
    if (draft.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "this needs the draft model: give it with -md");
    }
    Settings plain;
    plain.model = draft;
    plain.directory = directory;
    plain.max_bytes = max_bytes;
    plain.n_threads = n_threads;
    plain.n_gpu_layers = n_gpu_layers;
    plain.flash_attention = flash_attention;
    return plain;
}

Path Settings::folder() const {
    Path chosen = directory.empty() ? Path(environment("KVSEQ_DIR")) : directory;
    if (chosen.empty()) {
        const Path home = environment("HOME");
#ifdef __APPLE__
        const Path caches = home / "Library/Caches";
#else
        const Path xdg = environment("XDG_CACHE_HOME"), caches = xdg.is_absolute() ? xdg : home / ".cache";
#endif
        if (!caches.is_absolute()) {
            fail(KVSEQ_ERR_ARGUMENT, "there is no home folder to keep the cache in: set KVSEQ_DIR");
        }
        chosen = caches / "kvseq";
    }
    chosen = std::filesystem::absolute(chosen); // a host may change its working folder later
    return chosen.has_filename() ? chosen : chosen.parent_path();
}

store::Store Settings::store() const {
    store::Config config;
    config.directory = folder();
    config.max_bytes = max_bytes;
    config.hides_deltas = !may_depend;
    config.is_warming = is_warming;
    if (const std::string size = environment("KVSEQ_MAX_SIZE"); max_bytes == 0 && !size.empty()) {
        try {
            config.max_bytes = parse_cap(size);
        } catch (const Error &error) {
            fail(KVSEQ_ERR_ARGUMENT, "KVSEQ_MAX_SIZE: ", error.what());
        }
    }
    return store::Store(config);
}

} // namespace kvseq
