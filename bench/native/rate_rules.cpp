// What each rule of rate control buys: see docs/codec.md.
//
// A rule is turned off in a scenario where it should matter. Every step is then scaled until the size is what it was
// with the rule, so that the two KLs compare like with like. KL is noisy, so the squared error that the codec minimizes
// is compared too: it has no noise, but it cannot see errors that add up in attention.
#include "base/clock.h"
#include "bench.h"
#include "calibrate/context_trial.h"
#include "codec/distance.h"
#include "inputs.h"
#include "model/ggml_types.h"

#include <algorithm>
#include <cmath>
#include <memory>

namespace kvseq::bench {
namespace {

using calibrate::kNextTokens;
using calibrate::Trial;
using codec::EncodedChunk;
using codec::EncodeParams;
using codec::RateRules;

// These lengths and counts keep the whole run to a few minutes of two cores, with a 135M model.
constexpr size_t kOrdinaryLength = 1024;
constexpr size_t kOrdinaryTexts = 5;
constexpr size_t kSpecialLength = 512;
constexpr size_t kSpecialTexts = 3;

// A text, and the state of its first tokens.
struct PrefilledText {
    Tokens text;
    Buffer<uint8_t> state;
    state::Kv kv; // points into `state`

    Tokens prefix() const { return prefix_of(text, kv.n_tokens); }
};

// A state to save, and a trial of it.
struct Sample {
    std::shared_ptr<const PrefilledText> saved;
    std::shared_ptr<const Trial> trial;
    std::shared_ptr<const codec::DeltaReference> base; // may be null
};

struct Scenario {
    std::string name;
    std::vector<Sample> samples;
};

// Means over a scenario's samples.
struct Measurement {
    double bits = 0;
    double kl = 0;
    double quote_kl = 0;
    double restore_seconds = 0;
    double weighted_error = 0; // in arbitrary units
    std::vector<double> sample_kls;
};

// Makes samples from a text, and codes and scores them.
class Laboratory {
  public:
    // Errors are weighted by the profile of `yardstick`.
    Laboratory(const LlamaModel &model, Tokens text, EncodeParams yardstick)
        : facts_(model.facts()), context_(model, model.context_params(kOrdinaryLength + calibrate::kTailTokens)),
          text_(std::move(text)), yardstick_(std::move(yardstick)) {}

    // The `index`-th of `count` evenly spread excerpts, each long enough for a prefix of `length` and its trial.
    Tokens excerpt(size_t index, size_t count, size_t length) const {
        const size_t size = length + kNextTokens;
        const size_t first = (text_.size() - size) * index / count;
        return {&text_[first], &text_[first] + size};
    }

    std::shared_ptr<PrefilledText> prefill(const Tokens &text, size_t length) {
        Progress silent;
        calibrate::prefill(context_, text, length, silent);
        auto result = std::make_shared<PrefilledText>();
        result->text = text;
        result->state = copy_state(context_.get(), 0);
        result->kv = calibrate::parse_attention_kv(result->state.view(), facts_.has_values);
        return result;
    }

    Sample make_sample(const std::shared_ptr<const PrefilledText> &prefilled) {
        Sample sample;
        sample.saved = prefilled;
        sample.trial = std::make_shared<Trial>(calibrate::tails_in(context_), prefilled->state.view(), facts_,
                                               prefilled->text, pool_);
        return sample;
    }

    std::vector<EncodedChunk> encode(const Sample &sample, EncodeParams params) {
        const state::Kv &kv = sample.saved->kv;
        const Tokens tokens = sample.saved->prefix();
        params.ends = {0, kv.n_tokens};
        params.base = sample.base;
        return codec::encode(kv, tokens, {}, 0, kv.n_tokens, params, pool_);
    }

    double mean_bits(const Scenario &scenario, const EncodeParams &params) {
        double sum = 0;
        for (const Sample &sample : scenario.samples) {
            sum += bits_per_value(sample, encode(sample, params));
        }
        return sum / static_cast<double>(scenario.samples.size());
    }

    Measurement measure(const Scenario &scenario, const EncodeParams &params) {
        const double weight = 1 / static_cast<double>(scenario.samples.size());
        Measurement result;
        for (const Sample &sample : scenario.samples) {
            const std::vector<EncodedChunk> chunks = encode(sample, params);
            const Bytes state = sample.saved->state.view().copy();
            const state::Kv kv = calibrate::parse_attention_kv(state, facts_.has_values);
            const double decode_seconds = decode(sample, chunks, params, kv);
            const calibrate::Score score = sample.trial->score(state);
            const double error = codec::relative_error(sample.saved->kv, kv, 0, kv.n_tokens, yardstick_, pool_);
            result.bits += weight * bits_per_value(sample, chunks);
            result.kl += weight * score.kl;
            result.quote_kl += weight * score.kl_quote;
            result.restore_seconds += weight * (decode_seconds + score.restore_seconds);
            result.weighted_error += weight * error;
            result.sample_kls.push_back(score.kl);
        }
        return result;
    }

  private:
    static double bits_per_value(const Sample &sample, const std::vector<EncodedChunk> &chunks) {
        const state::Kv &kv = sample.saved->kv;
        const auto n_values = static_cast<double>(kv.n_tokens * values_per_token(kv.shape));
        return 8 * static_cast<double>(codec::payload_bytes(chunks)) / n_values;
    }

    // Decodes the chunks into `kv`, and returns the seconds that it took.
    double decode(const Sample &sample, const std::vector<EncodedChunk> &chunks, const EncodeParams &params,
                  const state::Kv &kv) {
        std::vector<codec::ChunkView> path;
        for (const EncodedChunk &chunk : chunks) {
            path.push_back(chunk.view());
            path.back().base = codec::Payload::read(chunk.payload).is_delta() ? sample.base : nullptr;
        }
        const Stopwatch decoding;
        const codec::ProfileSource profiles = [&](const Digest &) { return params.profile; };
        codec::decode(path, sample.saved->prefix(), kv, profiles, pool_);
        return decoding.seconds();
    }

    ModelFacts facts_;
    LlamaContext context_;
    Pool pool_{0};
    Tokens text_;
    EncodeParams yardstick_;
};

// ---- Scenarios

Scenario ordinary_text(Laboratory &lab) {
    Scenario scenario{"ordinary text"};
    for (size_t i = 0; i < kOrdinaryTexts; ++i) {
        const Tokens text = lab.excerpt(i, kOrdinaryTexts, kOrdinaryLength);
        scenario.samples.push_back(lab.make_sample(lab.prefill(text, kOrdinaryLength)));
    }
    return scenario;
}

Scenario short_prompt(Laboratory &lab) {
    constexpr size_t kShortLength = 256;
    Scenario scenario{"a prompt of 256 tokens"};
    for (size_t i = 0; i < kOrdinaryTexts; ++i) {
        const Tokens text = lab.excerpt(i, kOrdinaryTexts, kShortLength);
        scenario.samples.push_back(lab.make_sample(lab.prefill(text, kShortLength)));
    }
    return scenario;
}

// Each prompt has a few tokens replaced near its start, and is coded against the original.
Scenario edited_prompt(Laboratory &lab, const Scenario &ordinary, const EncodeParams &params) {
    constexpr size_t kEditPosition = 20;
    constexpr size_t kEditTokens = 4;
    Scenario scenario{"a delta after a short edit"};
    for (size_t i = 0; i < kSpecialTexts; ++i) {
        const Sample &original = ordinary.samples[i];
        const auto chunks = std::make_shared<const std::vector<EncodedChunk>>(lab.encode(original, params));
        auto base = std::make_shared<codec::DeltaReference>();
        base->tokens = original.saved->prefix();
        base->storage = chunks;
        for (const EncodedChunk &chunk : *chunks) {
            base->chunks.push_back(chunk.view());
        }

        Tokens text = original.saved->text;
        std::copy_n(text.end() - kEditTokens, kEditTokens, text.begin() + kEditPosition);
        Sample sample = lab.make_sample(lab.prefill(text, kOrdinaryLength));
        sample.base = base;
        scenario.samples.push_back(sample);
    }
    return scenario;
}

// Excerpts that `change` has altered before they are prefilled.
Scenario changed_text(Laboratory &lab, const char *name, size_t n_texts, const std::function<void(Tokens &)> &change) {
    Scenario scenario{name};
    for (size_t i = 0; i < n_texts; ++i) {
        Tokens text = lab.excerpt(i, n_texts, kSpecialLength);
        change(text);
        scenario.samples.push_back(lab.make_sample(lab.prefill(text, kSpecialLength)));
    }
    return scenario;
}

Scenario dominant_token(Laboratory &lab, int32_t filler) {
    return changed_text(lab, "one token at three positions in four", kSpecialTexts, [&](Tokens &text) {
        for (size_t position = 0; position < text.size(); ++position) {
            if (position % 4 != 0) {
                text[position] = filler;
            }
        }
    });
}

Scenario repeated_token(Laboratory &lab, int32_t token) {
    return changed_text(lab, "one token repeated", 1, [&](Tokens &text) { text.assign(text.size(), token); });
}

Scenario second_sinks(Laboratory &lab, int32_t end_of_text) {
    return changed_text(lab, "a doubled first token, and an end-of-text token", kSpecialTexts, [&](Tokens &text) {
        text[1] = text[0];
        text[kSpecialLength / 4] = end_of_text;
    });
}

// No text is known to make such a value in the models that can be tested here, so it is planted in the cache.
Scenario planted_outlier(Laboratory &lab) {
    constexpr uint16_t kThirtyThousand = 0x7753; // as f16
    Scenario scenario{"a planted value of 30,000"};
    for (size_t i = 0; i < kSpecialTexts; ++i) {
        const std::shared_ptr<PrefilledText> prefilled =
            lab.prefill(lab.excerpt(i, kSpecialTexts, kSpecialLength), kSpecialLength);
        const size_t middle_k = prefilled->kv.shape.n_layers() / 2;
        const state::Columns first_channel{middle_k, 0, sizeof(uint16_t)};
        prefilled->kv.write(first_channel, kSpecialLength / 2, 1, &kThirtyThousand, 0);
        scenario.samples.push_back(lab.make_sample(prefilled));
    }
    return scenario;
}

// ---- Comparisons

// The standard error of the mean difference between paired samples. It is NaN for a single pair.
double paired_standard_error(const std::vector<double> &a, const std::vector<double> &b) {
    const auto count = static_cast<double>(a.size());
    double mean = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        mean += (a[i] - b[i]) / count;
    }
    double squares = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        squares += std::pow(a[i] - b[i] - mean, 2);
    }
    return std::sqrt(squares / (count - 1) / count);
}

// A scenario, measured once with the rules on, and then with one of them off at a time.
class Comparison {
  public:
    // Rows are appended to `rows`.
    Comparison(Laboratory &lab, Scenario scenario, const EncodeParams &params, Json &rows)
        : lab_(lab), scenario_(std::move(scenario)), params_(params), rows_(rows),
          with_(lab.measure(scenario_, params)) {}

    // Adds the row of a rule, whose switch `turn_off` clears.
    void ablate(const char *rule, const std::function<void(RateRules &)> &turn_off) {
        EncodeParams params = params_;
        turn_off(params.rate_rules);
        const Measurement at_same_step = lab_.measure(scenario_, params);
        match_size(params, at_same_step.bits);
        add_row(rule, at_same_step, lab_.measure(scenario_, params));
    }

    // Adds a row that changes nothing but the luck of rounding, to show how large a difference is chance.
    void add_control() {
        EncodeParams params = params_;
        params.rate_rules.step_factor = 1.003F;
        add_row("none (control)", with_, lab_.measure(scenario_, params));
    }

  private:
    // Scales the steps until the size is that with the rule, by the secant method on the logarithms of both.
    void match_size(EncodeParams &params, double bits) const {
        constexpr int kMaxRounds = 8;
        constexpr double kTolerance = 0.002;
        constexpr double kMaxLogChange = 1;
        double slope = -0.8; // about right at a bit per value
        double error = std::log(bits / with_.bits);
        for (int round = 0; round < kMaxRounds && std::abs(error) > kTolerance; ++round) {
            const double log_change = std::clamp(-error / slope, -kMaxLogChange, kMaxLogChange);
            params.rate_rules.step_factor *= static_cast<float>(std::exp(log_change));
            const double new_error = std::log(lab_.mean_bits(scenario_, params) / with_.bits);
            slope = (new_error - error) / log_change;
            error = new_error;
            if (slope >= 0) {
                break; // the size does not follow the step, as when every row is exact
            }
        }
    }

    void add_row(const char *rule, const Measurement &at_same_step, const Measurement &without) {
        rows_.push_back({{"rule", rule},
                         {"scenario", scenario_.name},
                         {"level", name_of(params_.level)},
                         {"texts", scenario_.samples.size()},
                         {"bits with", with_.bits},
                         {"bits without, same step", at_same_step.bits},
                         {"bits without", without.bits},
                         {"KL with", with_.kl},
                         {"KL without, same step", at_same_step.kl},
                         {"KL without", without.kl},
                         {"KL standard error", paired_standard_error(with_.sample_kls, without.sample_kls)},
                         {"quote KL with", with_.quote_kl},
                         {"quote KL without", without.quote_kl},
                         {"error without / with", without.weighted_error / with_.weighted_error},
                         {"restore s with", with_.restore_seconds},
                         {"restore s without", without.restore_seconds}});
    }

    Laboratory &lab_;
    Scenario scenario_;
    EncodeParams params_;
    Json &rows_;
    Measurement with_;
};

// These are the scenarios that share the states of ordinary text.
void compare_on_ordinary_text(Laboratory &lab, const EncodeParams &params, Json &rows) {
    const Scenario ordinary = ordinary_text(lab);
    Comparison usual(lab, ordinary, params, rows);
    usual.add_control();
    usual.ablate("token_steps", [](RateRules &rules) { rules.token_steps = false; });
    usual.ablate("finer_ends", [](RateRules &rules) { rules.finer_ends = false; });
    usual.ablate("dead_zone", [](RateRules &rules) { rules.dead_zone = false; });
    usual.ablate("error_feedback", [](RateRules &rules) { rules.error_feedback = false; });
    usual.ablate("tile_means", [](RateRules &rules) { rules.tile_means = false; });

    // Detection finds the first sink too, except in an MLA cache. So this rule shows only where detection is off.
    EncodeParams without_detection = params;
    without_detection.rate_rules.exact_detected_sinks = false;
    Comparison(lab, {"ordinary text, with no sinks detected", ordinary.samples}, without_detection, rows)
        .ablate("exact_first_tokens", [](RateRules &rules) { rules.exact_first_tokens = false; });

    Comparison(lab, edited_prompt(lab, ordinary, params), params, rows).ablate("delta_dead_zone", [](RateRules &rules) {
        rules.delta_dead_zone = false;
    });
}

void compare_on_unusual_text(Laboratory &lab, const LlamaModel &model, const EncodeParams &params, Json &rows) {
    const int32_t zero = model.tokenizer().tokenize("0").back();
    const int32_t end_of_text = model.tokenizer().tokenize("<|endoftext|>").back();

    Comparison shorter(lab, short_prompt(lab), params, rows);
    shorter.ablate("finer_short_prefix", [](RateRules &rules) { rules.finer_short_prefix = false; });

    Comparison dominant(lab, dominant_token(lab, zero), params, rows);
    dominant.ablate("finer_dominant_token", [](RateRules &rules) { rules.finer_dominant_token = false; });

    Comparison repeated(lab, repeated_token(lab, zero), params, rows);
    repeated.ablate("exact_repeated_token", [](RateRules &rules) { rules.exact_repeated_token = false; });
    repeated.ablate("lossless_fallback", [](RateRules &rules) { rules.lossless_fallback = false; });

    Comparison sinks(lab, second_sinks(lab, end_of_text), params, rows);
    sinks.ablate("exact_detected_sinks", [](RateRules &rules) { rules.exact_detected_sinks = false; });

    Comparison outlier(lab, planted_outlier(lab), params, rows);
    outlier.ablate("exact_outliers", [](RateRules &rules) { rules.exact_outliers = false; });
}

} // namespace

Json rate_rules(const Settings &settings, const Path &text_path) {
    capture_llama_log();
    const LlamaModel model(settings.model, settings.compute);
    const std::shared_ptr<const codec::Profile> profile = installed_profile(settings, model);
    Laboratory lab(model, tokenize_file(model, text_path, 2 * kOrdinaryLength),
                   calibrated_params(profile, Level::compact));

    // At `compact`, the codec's own KL stands further above the noise floor, so differences show on fewer texts.
    Json rows = Json::array();
    compare_on_ordinary_text(lab, calibrated_params(profile, Level::compact), rows);
    compare_on_unusual_text(lab, model, calibrated_params(profile, Level::compact), rows);
    return rows;
}

} // namespace kvseq::bench
