#include "model/rope_frequencies.h"

#include <algorithm>
#include <cmath>

namespace kvseq {
namespace {

// The values of a tensor in any of a model's files; none if no file has it.
std::vector<float> read_tensor(const std::vector<GgufFile> &files, const char *name) {
    for (const GgufFile &file : files) {
        if (const auto tensor = file.tensor(name)) {
            return file.read_floats(*tensor);
        }
    }
    return {};
}

// What LongRoPE and Llama 3 divide each pair's frequency by; ones for other models.
std::vector<float> frequency_divisors(const std::vector<GgufFile> &files, size_t n_pairs) {
    std::vector<float> divisors(n_pairs, 1);
    for (const char *name : {kLongRopeFactors, "rope_freqs.weight"}) {
        std::vector<float> stored = read_tensor(files, name);
        if (stored.size() == n_pairs) {
            divisors = std::move(stored);
        }
    }
    return divisors;
}

// Fills in the model's own values wherever the context sets none.
RopeOptions with_model_defaults(RopeOptions rope, const GgufFile &file, const ModelFacts &facts) {
    if (rope.scaling == RopeScaling::unspecified) {
        rope.scaling = facts.rope.scaling;
    }
    if (rope.freq_base == 0) {
        rope.freq_base = static_cast<float>(file.number(facts.architecture + ".rope.freq_base", kDefaultRopeBase));
    }
    if (rope.scaling == RopeScaling::none) {
        rope.freq_scale = 1;
    } else if (rope.freq_scale == 0) {
        rope.freq_scale = facts.rope.freq_scale;
    }
    if (rope.yarn_ext_factor < 0) {
        rope.yarn_ext_factor = rope.scaling == RopeScaling::yarn ? 1 : 0;
    }
    if (rope.yarn_beta_fast < 0) {
        rope.yarn_beta_fast = facts.rope.yarn_beta_fast;
    }
    if (rope.yarn_beta_slow < 0) {
        rope.yarn_beta_slow = facts.rope.yarn_beta_slow;
    }
    if (rope.yarn_orig_ctx == 0) {
        rope.yarn_orig_ctx = facts.yarn_orig_ctx();
    }
    return rope;
}

// How much of `freq_scale` applies to a pair, from 0 to 1. Without YaRN, all of it does. YaRN leaves alone the pairs
// that turn more than `yarn_beta_fast` times over the original context, fully scales those that turn less than
// `yarn_beta_slow` times, and ramps in between.
double scaled_share(const RopeOptions &rope, double n_rotated, double pair) {
    if (rope.yarn_ext_factor == 0) {
        return 1;
    }
    const double base = rope.freq_base;
    const double original_context = rope.yarn_orig_ctx;
    const auto pair_that_turns = [&](double times) {
        return n_rotated * std::log(original_context / (times * 2 * M_PI)) / (2 * std::log(base));
    };
    const double ramp_begin = std::max(0.0, std::floor(pair_that_turns(rope.yarn_beta_fast)));
    const double ramp_end = std::min(n_rotated - 1, std::ceil(pair_that_turns(rope.yarn_beta_slow)));
    const double ramp = std::clamp((pair - ramp_begin) / std::max(ramp_end - ramp_begin, 1e-3), 0.0, 1.0);
    return 1 - rope.yarn_ext_factor * (1 - ramp);
}

} // namespace

std::vector<float> rope_frequencies(const std::vector<GgufFile> &files, const ModelFacts &facts,
                                    const RopeOptions &options) {
    constexpr double kMaxFrequency = 1e3; // more, or NaN, comes only from nonsense in the file
    const RopeOptions rope = with_model_defaults(options, files.front(), facts);
    const double base = rope.freq_base;
    const double scale = rope.freq_scale;
    const double in_file = files.front().number(facts.architecture + ".rope.dimension_count", facts.head_k);
    const double n_rotated = std::clamp<double>(in_file, 0, facts.head_k);
    const std::vector<float> divisors = frequency_divisors(files, static_cast<size_t>(n_rotated) / 2);

    std::vector<float> frequencies;
    for (size_t i = 0; i < divisors.size(); ++i) {
        const auto pair = static_cast<double>(i);
        const double unscaled = std::pow(base, -2 * pair / n_rotated) / divisors[i];
        const double frequency = unscaled * (1 + scaled_share(rope, n_rotated, pair) * (scale - 1));
        frequencies.push_back(std::abs(frequency) < kMaxFrequency ? static_cast<float>(frequency) : 0);
    }
    return frequencies;
}

std::vector<float> window_rope_frequencies(const GgufFile &file, const ModelFacts &facts) {
    // From Gemma 3 on, the windows turn faster than the other layers and are never scaled, whatever the file says.
    const bool is_recent_gemma = facts.architecture.rfind("gemma", 0) == 0 && facts.architecture >= "gemma3";
    const double base = file.number(facts.architecture + ".rope.freq_base_swa", is_recent_gemma ? kDefaultRopeBase : 0);
    const bool has_own_base = base >= 1;
    if (!has_own_base) {
        return facts.window_head_k == facts.head_k ? facts.frequencies : std::vector<float>();
    }
    const double as_other_layers = 2.0 * static_cast<double>(facts.frequencies.size());
    const double n_rotated = file.number(facts.architecture + ".rope.dimension_count_swa", as_other_layers);
    const size_t n_pairs =
        n_rotated > 0 ? static_cast<size_t>(std::min<double>(n_rotated, facts.window_head_k)) / 2 : 0;

    std::vector<float> frequencies;
    for (size_t pair = 0; pair < n_pairs; ++pair) {
        const double exponent = -static_cast<double>(pair) / static_cast<double>(n_pairs);
        frequencies.push_back(static_cast<float>(std::pow(base, exponent)));
    }
    return frequencies;
}

} // namespace kvseq
