#include "model/facts.h"

#include "model/gguf_file.h"
#include "store/admission.h"

#include <algorithm>
#include <cmath>

namespace kvseq {
namespace {

constexpr size_t kHashBlock = size_t{1} << 20;
constexpr const char *kLongFactors = "rope_factors_long.weight";

Digest hash_files(const std::vector<Path> &paths) {
    Writer digests;
    Bytes block(kHashBlock);
    for (const Path &path : paths) {
        const InputFile file(path);
        for (uint64_t at = 0; at < file.size(); at += kHashBlock) {
            const size_t count = std::min<uint64_t>(kHashBlock, file.size() - at);
            file.read(at, block.data(), count);
            digests.put(digest({block.data(), count}));
        }
    }
    return digest(digests.bytes);
}

// Empty if a file is too fresh to be remembered.
std::string stamp_files(const std::vector<Path> &paths) {
    std::string stamps = "model";
    for (const Path &path : paths) {
        const std::string stamp = InputFile(path).stamp();
        stamps = stamp.empty() || stamps.empty() ? "" : join(stamps, " ", stamp);
    }
    return stamps;
}

Digest remembered_digest(const store::Store &store, const std::vector<Path> &paths, const DigestKeeper &keep) {
    const std::string stamps = stamp_files(paths);
    if (stamps.empty()) {
        return hash_files(paths);
    }
    store::Record memo;
    memo.header.kind = store::Kind::model;
    memo.header.id = secure_digest(stamps);
    try {
        return Reader(store::read_record(store.config().record(memo.header.id)).payload).get<Digest>();
    } catch (const Error &) {
        memo.payload = View(hash_files(paths).bytes.data(), sizeof(Digest)).copy();
    }
    if (stamp_files(paths) == stamps) {
        if (keep) {
            keep(memo);
        } else {
            store_digest(store.without_waiting(), memo);
        }
    }
    return load<Digest>(memo.payload.data());
}

// The values of a tensor in any of a model's files; empty if none has it.
std::vector<float> read_tensor(const std::vector<GgufFile> &files, const char *name) {
    for (const GgufFile &file : files) {
        if (const auto tensor = file.tensor(name)) {
            return file.read_floats(*tensor);
        }
    }
    return {};
}

// A context's options, with the model's own values where it sets none, as llama.cpp fills them in.
RopeOptions with_defaults(RopeOptions rope, const GgufFile &file, const ModelFacts &facts) {
    if (rope.scaling == LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED) {
        rope.scaling = facts.rope_scaling;
    }
    if (rope.base == 0) {
        rope.base = static_cast<float>(file.number(facts.architecture + ".rope.freq_base", 10000));
    }
    if (rope.scaling == LLAMA_ROPE_SCALING_TYPE_NONE) {
        rope.scale = 1;
    } else if (rope.scale == 0) {
        rope.scale = facts.rope_scale;
    }
    if (rope.yarn_mix < 0) {
        rope.yarn_mix = rope.scaling == LLAMA_ROPE_SCALING_TYPE_YARN ? 1 : 0;
    }
    rope.yarn_fast = rope.yarn_fast < 0 ? facts.yarn_fast : rope.yarn_fast;
    rope.yarn_slow = rope.yarn_slow < 0 ? facts.yarn_slow : rope.yarn_slow;
    if (rope.yarn_context == 0) {
        rope.yarn_context = facts.yarn_context();
    }
    return rope;
}

std::vector<float> rope_frequencies(const std::vector<GgufFile> &files, const ModelFacts &facts,
                                    const RopeOptions &options) {
    const RopeOptions rope = with_defaults(options, files[0], facts);
    const double base = rope.base, scale = rope.scale, original = rope.yarn_context;
    const double rotated = std::clamp<double>(
        files[0].number(facts.architecture + ".rope.dimension_count", facts.head_k), 0, facts.head_k);
    std::vector<float> factors(static_cast<size_t>(rotated) / 2, 1);
    for (const char *name : {kLongFactors, "rope_freqs.weight"}) {
        if (const std::vector<float> found = read_tensor(files, name); found.size() == factors.size()) {
            factors = found;
        }
    }
    // YaRN scales only the pairs that turn less than `yarn_fast` times over the original context, and fully those
    // that turn less than `yarn_slow` times.
    const auto pair_turning = [&](double turns) {
        return rotated * std::log(original / (turns * 2 * M_PI)) / (2 * std::log(base));
    };
    const double fast = std::max(0.0, std::floor(pair_turning(rope.yarn_fast))),
                 slow = std::min(rotated - 1, std::ceil(pair_turning(rope.yarn_slow)));

    std::vector<float> frequencies;
    for (size_t i = 0; i < factors.size(); ++i) {
        const auto pair = static_cast<double>(i);
        const double ramp = std::clamp((pair - fast) / std::max(slow - fast, 1e-3), 0.0, 1.0);
        const double scaled = rope.yarn_mix == 0 ? 1 : 1 - rope.yarn_mix * (1 - ramp);
        const double frequency = std::pow(base, -2 * pair / rotated) / factors[i] * (1 + scaled * (scale - 1));
        frequencies.push_back(std::abs(frequency) < 1e3 ? static_cast<float>(frequency) : 0);
    }
    return frequencies;
}

// Gemma's windows, from the third on, turn faster than its other layers and are never scaled.
std::vector<float> frequencies_in_window(const GgufFile &file, const ModelFacts &facts) {
    const bool is_gemma = facts.architecture.rfind("gemma", 0) == 0 && facts.architecture >= "gemma3";
    const double base = file.number(facts.architecture + ".rope.freq_base_swa", is_gemma ? 10000 : 0);
    if (!(base >= 1)) {
        return facts.window_head_k == facts.head_k ? facts.frequencies : std::vector<float>();
    }
    const double own = file.number(facts.architecture + ".rope.dimension_count_swa",
                                   2.0 * static_cast<double>(facts.frequencies.size()));
    std::vector<float> frequencies(own > 0 ? static_cast<size_t>(std::min<double>(own, facts.window_head_k)) / 2 : 0);
    for (size_t i = 0; i < frequencies.size(); ++i) {
        frequencies[i] =
            static_cast<float>(std::pow(base, -static_cast<double>(i) / static_cast<double>(frequencies.size())));
    }
    return frequencies;
}

void read_rope_defaults(const GgufFile &file, ModelFacts &facts) {
    const auto number = [&](const char *key, double otherwise) {
        return static_cast<float>(file.number(facts.architecture + key, otherwise));
    };
    const auto length = [&](const char *key) {
        return static_cast<uint32_t>(std::clamp<double>(file.number(facts.architecture + key), 0, UINT32_MAX));
    };
    facts.rope_base = number(".rope.scaling.alpha", 0) > 0 ? 0 : number(".rope.freq_base", 10000);
    const float factor = number(".rope.scaling.factor", number(".rope.scale_linear", 0));
    facts.rope_scale = factor == 0 ? 1 : 1 / factor;
    const std::string scaling = file.text(facts.architecture + ".rope.scaling.type");
    facts.rope_scaling = rope_scaling_named(scaling.empty() ? "linear" : scaling);
    facts.yarn_attention = number(".rope.scaling.yarn_attn_factor", facts.yarn_attention);
    facts.yarn_fast = number(".rope.scaling.yarn_beta_fast", facts.architecture == "grok" ? 8 : facts.yarn_fast);
    facts.yarn_slow = number(".rope.scaling.yarn_beta_slow", facts.yarn_slow);
    facts.trained_context = length(".context_length");
    facts.original_context = length(".rope.scaling.original_context_length");
}

} // namespace

std::vector<Path> model_files(const Path &first) {
    const std::string name = first.string(), middle = "-00001-of-", ending = ".gguf";
    const size_t at = name.rfind(middle), digits = 5;
    if (at == std::string::npos || name.size() != at + middle.size() + digits + ending.size()) {
        return {first};
    }
    const std::string total = name.substr(at + middle.size(), digits);
    std::vector<Path> files{first};
    const long count = std::strtol(total.c_str(), nullptr, 10);
    for (long part = 2; part <= count; ++part) {
        files.emplace_back(
            join(name.substr(0, at), "-", std::to_string(100000 + part).substr(1), "-of-", total, ending));
    }
    return files;
}

void require_gguf(const Path &first, const char *what) {
    if (first.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "no ", what, " was given");
    }
    try {
        for (const Path &path : model_files(first)) {
            const InputFile file(path);
            if (file.size() < 4 || View(file.read(0, 4)).text() != "GGUF") {
                fail(KVSEQ_ERR_MODEL, path.string(), file.size() ? " is not a GGUF file" : " is empty");
            }
        }
    } catch (const Error &error) {
        fail(KVSEQ_ERR_MODEL, what, ": ", error.what());
    }
}

void store_digest(const store::Store &store, const store::Record &memo) {
    try {
        store.change([&](store::Transaction &change) { admit(change, memo, memo.header.id, {}, 0); });
    } catch (const Error &) { // NOLINT(bugprone-empty-catch): the next call just hashes again
    }
}

Digest gguf_digest(const store::Store &store, const Path &path, const char *what, const DigestKeeper &keep) {
    require_gguf(path, what);
    return remembered_digest(store, model_files(path), keep);
}

ModelFacts ModelFacts::read(const Path &path, const RopeOptions &rope) {
    require_gguf(path);
    std::vector<GgufFile> files;
    for (const Path &part : model_files(path)) {
        files.emplace_back(part, KVSEQ_ERR_MODEL);
    }
    const GgufFile &file = files[0]; // it has the metadata
    ModelFacts facts;
    facts.architecture = file.text("general.architecture");
    facts.name = file.has("general.name") ? file.text("general.name") : path.stem().string();
    const auto count = [&](const char *key, uint32_t otherwise = 0) {
        const double value = file.number(facts.architecture + key, otherwise);
        return value >= 0 && value <= 1 << 20 ? static_cast<uint32_t>(value) : 0;
    };
    facts.n_layers = count(".block_count");
    if (facts.n_layers == 0) {
        fail(KVSEQ_ERR_MODEL, path.string(), " is a GGUF file, but not a language model");
    }
    facts.n_heads = count(".attention.head_count");
    facts.n_kv_heads = count(".attention.head_count_kv", facts.n_heads);
    const uint32_t head = facts.n_heads ? count(".embedding_length") / facts.n_heads : 0;
    facts.head_k = count(".attention.key_length", head);
    facts.head_v = count(".attention.value_length", head);
    facts.has_values = count(".attention.key_length_mla") == 0;
    read_rope_defaults(file, facts);
    facts.has_long_rope = std::any_of(files.begin(), files.end(),
                                      [](const GgufFile &part) { return part.tensor(kLongFactors).has_value(); });
    facts.has_long_rope_in_later_file = facts.has_long_rope && !file.tensor(kLongFactors);
    facts.frequencies = rope_frequencies(files, facts, rope);
    facts.window_head_k = count(".attention.key_length_swa", facts.head_k);
    facts.window_frequencies = frequencies_in_window(file, facts);

    static constexpr std::array kPlain{"llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "gpt2", "gemma", "granite"};
    facts.plain = std::find(kPlain.begin(), kPlain.end(), facts.architecture) != kPlain.end() &&
                  count(".attention.sliding_window") == 0 &&
                  file.array(facts.architecture + ".attention.head_count_kv", GGUF_TYPE_INT32, 4).size == 0 &&
                  file.array(facts.architecture + ".attention.head_count_kv", GGUF_TYPE_UINT32, 4).size == 0 &&
                  count(".nextn_predict_layers") == 0 && head != 0;
    return facts;
}

bool ModelFacts::fits(const state::Shape &shape) const {
    bool same = shape.n_layers() == n_layers;
    for (size_t i = 0; same && i < shape.tensors.size(); ++i) {
        same = values_in(shape.tensors[i]) == size_t{n_kv_heads} * (i < n_layers ? head_k : head_v);
    }
    return same;
}

size_t values_in(const state::TensorShape &tensor) {
    if (tensor.type == state::kTypeF16) {
        return tensor.width(); // spares the common case loading llama.cpp
    }
    if (tensor.type >= GGML_TYPE_COUNT) {
        return 0;
    }
    const ggml_type_traits *traits = libllama().ggml_get_type_traits(static_cast<ggml_type>(tensor.type));
    const bool whole = traits->type_size && tensor.row_bytes % traits->type_size == 0;
    return whole ? tensor.row_bytes / traits->type_size * traits->blck_size : 0;
}

size_t values_per_token(const state::Shape &shape) {
    size_t sum = 0;
    for (const state::TensorShape &tensor : shape.tensors) {
        sum += values_in(tensor);
    }
    return sum;
}

} // namespace kvseq
