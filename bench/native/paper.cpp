// The paper's claims, on one stretch of text: see docs/paper.md.
#include "base/text.h"
#include "bench.h"
#include "calibrate/floor.h"
#include "calibrate/matrix.h"
#include "calibrate/methods.h"
#include "codec/lossy_v1/section.h"
#include "codec/lossy_v1/sensitivity_transform.h"
#include "codec/container.h"
#include "entropy/token_trie.h"
#include "llama/device.h"
#include "llama/forward.h"
#include "model/geometry.h"
#include "model/profiles.h"

#include <cmath>

namespace kvseq::bench {
namespace {

using namespace calibrate;

constexpr size_t kPrefix = 1024, kLongest = 7680;

Json row_of(const std::string &name, const Score &score) {
    return {
        {"method", name}, {"bits per token", score.token_bits}, {"KL", score.kl}, {"restore s", score.restore_seconds}};
}

std::vector<double> surprisals(const LlamaContext &runner, const Tokens &tokens) {
    runner.clear();
    std::vector<double> bits(1);
    const int32_t size = vocabulary_size(runner.get());
    for (size_t first = 0; first < kPrefix; first += LlamaContext::kBatch) {
        runner.evaluate(tokens, first, first + LlamaContext::kBatch, first);
        for (int32_t i = 0; i < static_cast<int32_t>(LlamaContext::kBatch); ++i) {
            const float *logits = libllama().llama_get_logits_ith(runner.get(), i), own = logits[tokens[first + i + 1]];
            bits.push_back(std::log2(std::accumulate(logits, logits + size, 0.0, [&](double sum, float logit) {
                return sum + std::exp(static_cast<double>(logit - own));
            })));
        }
    }
    return bits;
}

// By the token's surprisal: the weighed energy that each predictor leaves, as a share of all there is.
Json residuals(const codec::Profile &profile, const state::Kv &kv, const state::Kv &expected,
               const std::vector<double> &bits, const std::vector<codec::EncodedChunk> &chunks, Pool &pool) {
    constexpr std::array kEdges{0.5, 2.0, 6.0, 1e9};
    std::array<std::array<double, 4>, kEdges.size()> sums{}; // tokens, energy, top-k's, default's
    const auto bin = [&](size_t t) -> auto & {
        return sums[std::lower_bound(kEdges.begin(), kEdges.end(), bits[t]) - kEdges.begin()];
    };
    const codec::Rope rope(profile.geometry.frequencies, 0, kPrefix, pool);
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        const codec::Slice slice = profile.geometry.slice(stage);
        const size_t width = slice.width();
        const auto weighed = [&](const state::Kv &from) {
            Matrix values(kPrefix, width), out = values;
            codec::read_values(from, slice, 0, kPrefix, values.rows());
            rope.undo(slice, 0, kPrefix, values.rows());
            codec::Weighing(profile.stages[stage], slice).apply(values.rows(), kPrefix, out.rows());
            return out;
        };
        const Matrix actual = weighed(kv), guessed = weighed(expected);
        for (const codec::EncodedChunk &chunk : chunks) {
            const codec::Payload payload = codec::Payload::read(chunk.payload);
            std::vector<int16_t> integers(chunk.count * width);
            entropy::decode_residuals(codec::Section::read(payload.sections[stage], chunk.count).residuals,
                                      {chunk.count, width}, integers.data());
            for (size_t t = std::max<size_t>(chunk.begin, codec::kSinkTokens); t < chunk.begin + chunk.count; ++t) {
                bin(t)[0] += stage == 0;
                for (size_t c = 0; c < width; ++c) {
                    bin(t)[1] += std::pow(actual[t][c], 2);
                    bin(t)[2] += std::pow(actual[t][c] - guessed[t][c], 2);
                    bin(t)[3] +=
                        std::pow(payload.step * static_cast<float>(integers[(t - chunk.begin) * width + c]), 2);
                }
            }
        }
    }
    Json rows = Json::array();
    for (size_t i = 0; i < sums.size(); ++i) {
        rows.push_back({{"surprisal from", i ? kEdges[i - 1] : 0},
                        {"tokens", sums[i][0]},
                        {"topk 4 leaves %", 100 * sums[i][2] / sums[i][1]},
                        {"default leaves %", 100 * sums[i][3] / sums[i][1]}});
    }
    return rows;
}

Json by_position(const LlamaModel &model, const Tokens &text, const codec::EncodeParams &encode_params, Pool &pool) {
    constexpr uint32_t kStretch = 6 * codec::kChunkTokens;
    const Tokens tokens = first_of(text, std::min<size_t>(kLongest, model.trained_context()));
    const state::Built computed = compute_kv(model, tokens);
    std::vector<double> bytes(tokens.size() / kStretch + 1);
    for (uint32_t at = 0; at < tokens.size(); at += codec::kSegmentTokens) {
        for (const codec::EncodedChunk &chunk :
             codec::encode(computed.kv, tokens, {}, at, tokens.size(), encode_params, pool)) {
            bytes[chunk.begin / kStretch] += static_cast<double>(chunk.payload.size());
        }
    }
    Json rows = Json::array();
    for (size_t i = 0; i + 1 < bytes.size(); ++i) {
        rows.push_back({{"positions from", i * kStretch}, {"bits per token", 8 * bytes[i] / kStretch}});
    }
    return rows;
}

} // namespace

Json paper(const Settings &settings, const Path &path) {
    capture_llama_log();
    const LlamaModel model(settings.model, settings.compute);
    const ModelFacts facts = model.facts();
    const Tokens text = model.tokenizer().tokenize(read_text(path));
    if (text.size() < kPrefix + kNextTokens) {
        fail(KVSEQ_ERR_ARGUMENT, path.string(), " is too short");
    }
    const LlamaContext runner(model, model.context_params(kPrefix + kTailTokens));
    Progress silent;
    Pool pool(0);
    const Stopwatch prefilling;
    prefill(runner, text, kPrefix, silent);
    Score replay;
    replay.restore_seconds = prefilling.seconds();
    replay.token_bits = 8.0 * static_cast<double>(entropy::encode_tokens(first_of(text, kPrefix)).size()) / kPrefix;
    const Buffer<uint8_t> state = copy_state(runner.get(), 0);
    const state::Kv kv = kv_of(state.view(), facts.has_values);
    const codec::Geometry geometry = geometry_of(facts, kv.shape);
    const Trial trial(runner, state.view(), facts, text, pool);

    Json curve = Json::array({row_of("replay", replay)});
    for (const uint32_t top_k : {0, 1, 4, 20}) {
        Settings chosen = settings;
        chosen.cache.predictor = top_k ? Predictor::topk : Predictor::draft;
        chosen.cache.top_k = top_k;
        chosen.draft_model = top_k ? Path() : settings.draft_model;
        const Methods methods(chosen, model, geometry);
        for (const Method &method : methods.all) {
            if (method.name.rfind("high,", 0) == 0 ||
                (top_k == 0 && (method.name == "high" || method.name == "q5_0"))) {
                curve.push_back(row_of(method.name, method.score(trial)));
            }
        }
    }

    codec::EncodeParams encode_params{Level::high, nullptr, 0, geometry};
    use_profile(encode_params, Profiles(settings.store, GgmlDevice::open(settings.compute))
                                   .current(Identity::of(settings, facts).profile_keys()));
    for (const int bits : {3, 4}) {
        const Buffer<uint8_t> rounded(state.size());
        std::copy_n(state.data(), state.size(), rounded.data());
        const double token_bits = turboquant(geometry, kv_of(rounded.view(), facts.has_values), bits, pool);
        Score alone = trial.score(rounded.view()), size;
        alone.token_bits = token_bits;
        curve.push_back(row_of(join("TurboQuant ", bits), alone));
        Score both =
            trial.score(Trial(runner, rounded.view(), facts, text, pool).round_trip(encode_params, size).view());
        both.add(size, 1);
        curve.push_back(row_of(join("TurboQuant ", bits, ", then high"), both));
    }

    const Floor floor = measure_floor(runner, first_of(text, kPrefix), silent);
    const state::Built expected = compute_expected_kv(model, model, trial.prefix(), 4);
    return {{"curve", curve},
            {"floor", {{{"surprisal", floor.surprisal}, {"coded", floor.coded}, {"raw", 8 * kv.shape.token_bytes()}}}},
            {"residuals", residuals(*encode_params.profile, kv, expected.kv, surprisals(runner, text),
                                    codec::encode(kv, text, {}, 0, kPrefix, encode_params, pool), pool)},
            {"positions", by_position(model, text, encode_params, pool)}};
}

} // namespace kvseq::bench
