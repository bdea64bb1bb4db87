// Tests the claims of the paper that docs/paper.md discusses, on the start of one text.
#include "base/clock.h"
#include "bench.h"
#include "calibrate/algebra/matrix.h"
#include "calibrate/floor.h"
#include "calibrate/methods.h"
#include "codec/common/rope.h"
#include "codec/lossy/section.h"
#include "codec/lossy/sensitivity_transform.h"
#include "entropy/token_trie.h"
#include "inputs.h"
#include "llama/forward.h"
#include "model/geometry.h"

#include <array>
#include <cmath>

namespace kvseq::bench {
namespace {

constexpr size_t kPaperPrefix = 1024;

// ---- The curve of size against KL

Json curve_row(const std::string &method, const calibrate::Score &score) {
    return {{"method", method},
            {"bits per token", score.bits_per_token},
            {"KL", score.kl},
            {"restore s", score.restore_seconds}};
}

// Leaves the prefix's state in the context. Storing only the tokens is exact, and restoring is a prefill.
calibrate::Score score_replay(const LlamaContext &context, const Tokens &text) {
    Progress silent;
    const Stopwatch prefilling;
    calibrate::prefill(context, text, kPaperPrefix, silent);
    calibrate::Score score;
    score.restore_seconds = prefilling.seconds();
    const Bytes coded = entropy::encode_tokens(prefix_of(text, kPaperPrefix));
    score.bits_per_token = 8.0 * static_cast<double>(coded.size()) / kPaperPrefix;
    return score;
}

// Methods names a level with a predictor as "LEVEL, PREDICTOR".
bool is_high_with_predictor(const calibrate::Method &method) { return method.name.rfind("high,", 0) == 0; }

void add_predictor_rows(Json &curve, const Settings &settings, const LlamaModel &model, const codec::Geometry &geometry,
                        const calibrate::Trial &trial) {
    Settings with_draft_model = settings;
    with_draft_model.cache.predictor = Predictor::draft;
    const calibrate::Methods draft_methods(with_draft_model, model, geometry);
    for (const calibrate::Method &method : draft_methods.all) {
        if (method.name == "q5_0" || method.name == "high" || is_high_with_predictor(method)) {
            curve.push_back(curve_row(method.name, method.score(trial)));
        }
    }

    for (const uint32_t top_k : {1, 4, 20}) {
        Settings with_top_k = settings;
        with_top_k.cache.predictor = Predictor::topk;
        with_top_k.cache.top_k = top_k;
        with_top_k.draft_model.clear();
        const calibrate::Methods top_k_methods(with_top_k, model, geometry);
        for (const calibrate::Method &method : top_k_methods.all) {
            if (is_high_with_predictor(method)) {
                curve.push_back(curve_row(method.name, method.score(trial)));
            }
        }
    }
}

// ---- What each predictor leaves, by the token's surprisal

// The surprisal of each of the prefix's tokens, in bits. The first has none, and gets 0.
std::vector<double> surprisals(const LlamaContext &context, const Tokens &text) {
    context.clear();
    const int32_t n_vocabulary = vocabulary_size(context.get());
    std::vector<double> bits{0};
    for (size_t first = 0; first < kPaperPrefix; first += LlamaContext::kBatch) {
        context.evaluate(text, first, first + LlamaContext::kBatch, first);
        for (uint32_t i = 0; i < LlamaContext::kBatch; ++i) {
            const float *logits = libllama().llama_get_logits_ith(context.get(), static_cast<int32_t>(i));
            const float next_token_logit = logits[text[first + i + 1]];
            double inverse_probability = 0;
            for (int32_t token = 0; token < n_vocabulary; ++token) {
                inverse_probability += std::exp(static_cast<double>(logits[token] - next_token_logit));
            }
            bits.push_back(std::log2(inverse_probability));
        }
    }
    return bits;
}

// Sums of squares in the space that is coded, over one position or several.
struct Energies {
    double total = 0;
    double left_by_top_k = 0;   // the difference from the expected KV
    double left_by_default = 0; // the quantized residuals of the default predictor
};

calibrate::Matrix transformed_vectors(const state::Kv &kv, const codec::Profile &profile, size_t stage,
                                      const codec::Rope &rope) {
    const codec::Slice slice = profile.geometry.slice(stage);
    calibrate::Matrix vectors(kPaperPrefix, slice.width());
    codec::read_values(kv, slice, 0, kPaperPrefix, vectors.rows());
    rope.undo(slice, 0, kPaperPrefix, vectors.rows());
    calibrate::Matrix transformed(kPaperPrefix, slice.width());
    const codec::lossy::SensitivityTransform transform(profile.stages[stage], slice);
    transform.apply(vectors.rows(), kPaperPrefix, transformed.rows());
    return transformed;
}

void add_coded_energies(std::vector<Energies> &by_position, const codec::EncodedChunk &chunk) {
    const codec::Payload payload = codec::Payload::read(chunk.payload);
    for (const View &coded : payload.sections) {
        const auto section = codec::lossy::Section::read(coded, payload.method, chunk.count);
        std::vector<int16_t> integers(chunk.count * section.width);
        entropy::decode_residuals(section.residuals, {chunk.count, section.width}, integers.data());
        for (size_t row = 0; row < chunk.count; ++row) {
            const float scale = section.row_steps.empty() ? 1 : codec::lossy::row_step_scale(section.row_steps[row]);
            for (size_t c = 0; c < section.width; ++c) {
                const float residual = payload.step * scale * static_cast<float>(integers[row * section.width + c]);
                by_position[chunk.begin + row].left_by_default += std::pow(residual, 2);
            }
        }
    }
}

std::vector<Energies> energies_by_position(const state::Kv &kv, const state::Kv &expected_kv, const Tokens &text,
                                           const codec::EncodeParams &params, Pool &pool) {
    const codec::Profile &profile = *params.profile;
    const codec::Rope rope(profile.geometry.frequencies, 0, kPaperPrefix, pool);
    std::vector<Energies> by_position(kPaperPrefix);
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        const calibrate::Matrix actual = transformed_vectors(kv, profile, stage, rope);
        const calibrate::Matrix expected = transformed_vectors(expected_kv, profile, stage, rope);
        for (size_t position = 0; position < kPaperPrefix; ++position) {
            for (size_t c = 0; c < actual.n_columns; ++c) {
                by_position[position].total += std::pow(actual[position][c], 2);
                by_position[position].left_by_top_k += std::pow(actual[position][c] - expected[position][c], 2);
            }
        }
    }
    for (const codec::EncodedChunk &chunk : codec::encode(kv, text, {}, 0, kPaperPrefix, params, pool)) {
        add_coded_energies(by_position, chunk);
    }
    return by_position;
}

// The share of the energy that each predictor leaves, in bins of surprisal. The sinks are left out.
Json residual_rows(const std::vector<Energies> &by_position, const std::vector<double> &surprisal) {
    constexpr std::array kBinStarts{0.0, 0.5, 2.0, 6.0};
    std::array<Energies, kBinStarts.size()> sums{};
    std::array<double, kBinStarts.size()> n_tokens{};
    for (size_t position = codec::kSinkTokens; position < by_position.size(); ++position) {
        size_t bin = 0;
        while (bin + 1 < kBinStarts.size() && surprisal[position] > kBinStarts[bin + 1]) {
            ++bin;
        }
        ++n_tokens[bin];
        sums[bin].total += by_position[position].total;
        sums[bin].left_by_top_k += by_position[position].left_by_top_k;
        sums[bin].left_by_default += by_position[position].left_by_default;
    }

    Json rows = Json::array();
    for (size_t bin = 0; bin < kBinStarts.size(); ++bin) {
        rows.push_back({{"surprisal from", kBinStarts[bin]},
                        {"tokens", n_tokens[bin]},
                        {"topk 4 leaves %", 100 * sums[bin].left_by_top_k / sums[bin].total},
                        {"default leaves %", 100 * sums[bin].left_by_default / sums[bin].total}});
    }
    return rows;
}

// ---- The rate along a long sequence

Json position_rows(const LlamaModel &model, const Tokens &text, const codec::EncodeParams &params, Pool &pool) {
    constexpr uint32_t kBinTokens = 6 * codec::kChunkTokens;
    constexpr uint32_t kMaxBins = 5;
    const Tokens tokens = prefix_of(text, std::min(kMaxBins * kBinTokens, model.trained_context()));
    const state::Built prefilled = compute_kv(model, tokens);

    std::vector<double> bytes(ceil_div(tokens.size(), kBinTokens));
    for (uint32_t begin = 0; begin < tokens.size(); begin += codec::kSegmentTokens) {
        for (const codec::EncodedChunk &chunk :
             codec::encode(prefilled.kv, tokens, {}, begin, tokens.size(), params, pool)) {
            bytes[chunk.begin / kBinTokens] += static_cast<double>(chunk.payload.size());
        }
    }
    Json rows = Json::array();
    const size_t n_full_bins = tokens.size() / kBinTokens;
    for (size_t bin = 0; bin < n_full_bins; ++bin) {
        rows.push_back({{"positions from", bin * kBinTokens}, {"bits per token", 8 * bytes[bin] / kBinTokens}});
    }
    return rows;
}

} // namespace

Json paper(const Settings &settings, const Path &text_path) {
    capture_llama_log();
    const LlamaModel model(settings.model, settings.compute);
    const ModelFacts &facts = model.facts();
    const codec::EncodeParams high = calibrated_params(installed_profile(settings, model), Level::high);
    const Tokens text = tokenize_file(model, text_path, kPaperPrefix + calibrate::kNextTokens);
    const LlamaContext context(model, model.context_params(kPaperPrefix + calibrate::kTailTokens));
    Pool pool(0);

    Json curve = Json::array({curve_row("replay", score_replay(context, text))});
    const Buffer<uint8_t> state = copy_state(context.get(), 0);
    const state::Kv kv = calibrate::parse_attention_kv(state.view(), facts.has_values);
    const codec::Geometry geometry = geometry_of(facts, kv.shape);
    const calibrate::Trial trial(calibrate::tails_in(context), state.view(), facts, text, pool);
    add_predictor_rows(curve, settings, model, geometry, trial);

    for (const int bits : {3, 4}) {
        const Bytes quantized = state.view().copy();
        const double bits_per_token =
            turboquant(geometry, calibrate::parse_attention_kv(quantized, facts.has_values), bits, pool);
        calibrate::Score alone = trial.score(quantized);
        alone.bits_per_token = bits_per_token;
        curve.push_back(curve_row(join("TurboQuant ", bits), alone));

        // The codec is given the quantized state, but its result is scored against the original.
        const calibrate::Trial of_quantized(calibrate::tails_in(context), quantized, facts, text, pool);
        calibrate::Score size_and_time;
        calibrate::Score both = trial.score(of_quantized.round_trip(high, size_and_time).view());
        both.add(size_and_time, 1);
        curve.push_back(curve_row(join("TurboQuant ", bits, ", then high"), both));
    }

    Progress silent;
    const calibrate::EntropyFloor floor = calibrate::measure_floor(context, trial.prefix(), silent);
    const Json floor_row{{"surprisal", floor.surprisal}, {"coded", floor.coded}, {"raw", 8 * kv.shape.token_bytes()}};

    constexpr size_t kTopK = 4;
    const state::Built expected = compute_expected_kv(model, model, trial.prefix(), kTopK);
    const std::vector<Energies> energies = energies_by_position(kv, expected.kv, text, high, pool);

    return {{"curve", curve},
            {"floor", Json::array({floor_row})},
            {"residuals", residual_rows(energies, surprisals(context, text))},
            {"positions", position_rows(model, text, high, pool)}};
}

} // namespace kvseq::bench
