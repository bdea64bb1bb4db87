#include "calibrate/measure.h"

#include "base/clock.h"
#include "base/text.h"
#include "calibrate/common/report.h"
#include "calibrate/floor.h"
#include "calibrate/methods.h"
#include "entropy/token_trie.h"
#include "llama/probe.h"
#include "model/geometry.h"
#include "model/ggml_types.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

constexpr size_t kDefaultMeasuredPrefix = 2048;
constexpr size_t kMinMeasuredPrefix = 144; // The quotation must fit in it.
constexpr size_t kMaxExcerptsPerText = 3;
// The floor is measured on no more tokens than this, because each is evaluated alone, and twice.
constexpr size_t kMaxFloorTokens = 1024;

// The parts of the user's texts that are measured on.
struct Excerpts {
    size_t n_prefix = 0;
    std::vector<Tokens> tokens; // Each has a prefix, and kNextTokens more.
};

// Returns the length of prefix that the options ask for, or else the default, as far as the context allows.
size_t wanted_prefix_length(const CalibrationOptions &options, const LlamaModel &model) {
    const uint32_t chosen_n_ctx = model.options().context.n_ctx;
    const size_t n_ctx = chosen_n_ctx != 0 ? chosen_n_ctx : model.trained_context();
    const size_t room = n_ctx > kTailTokens ? n_ctx - kTailTokens : 0;
    const size_t n_prefix = options.n_tokens != 0 ? options.n_tokens : std::min(kDefaultMeasuredPrefix, room);
    if (n_prefix < kMinMeasuredPrefix || n_prefix > room) {
        fail(KVSEQ_ERR_ARGUMENT, "cannot measure with ", n_prefix, " tokens: it takes at least ", kMinMeasuredPrefix,
             ", and ", kTailTokens, " more within the context of ", n_ctx);
    }
    return n_prefix;
}

// Cuts consecutive excerpts from the start of each text. Unless the options give the prefix's length, it shrinks to
// fit the shortest text.
Excerpts cut_excerpts(const CalibrationOptions &options, const LlamaModel &model) {
    Excerpts excerpts;
    excerpts.n_prefix = wanted_prefix_length(options, model);
    const size_t min_prefix = options.n_tokens != 0 ? excerpts.n_prefix : kMinMeasuredPrefix;
    const size_t min_length = min_prefix + kNextTokens;

    std::vector<Tokens> texts;
    for (const Path &path : options.texts) {
        const size_t max_length = kMaxExcerptsPerText * (excerpts.n_prefix + kNextTokens);
        Tokens text = model.tokenizer().tokenize_start(read_text(path), max_length);
        if (text.size() < min_length) {
            fail(KVSEQ_ERR_ARGUMENT, path.string(), " is too short: it has ", text.size(),
                 " tokens, and measuring needs ", min_length);
        }
        excerpts.n_prefix = std::min(excerpts.n_prefix, text.size() - kNextTokens);
        texts.push_back(std::move(text));
    }

    const bool starts_with_bos = libllama().llama_vocab_get_add_bos(model.vocabulary());
    const size_t length = excerpts.n_prefix + kNextTokens;
    for (const Tokens &text : texts) {
        const size_t count = std::min(text.size() / length, kMaxExcerptsPerText);
        for (size_t i = 0; i < count; ++i) {
            const int32_t *first = text.data() + i * length;
            Tokens &excerpt = excerpts.tokens.emplace_back(first, first + length);
            if (starts_with_bos) {
                excerpt[0] = text[0];
            }
        }
    }
    return excerpts;
}

// Returns what scoring one excerpt with that method costs.
double method_cost(const Method &method, size_t n_prefix) {
    return kTailCost * kTailTokens + method.cost * static_cast<double>(n_prefix);
}

// Returns what score_excerpts() costs.
double scoring_cost(const Excerpts &excerpts, const std::vector<Method> &methods) {
    auto per_excerpt = static_cast<double>(excerpts.n_prefix);
    for (const Method &method : methods) {
        per_excerpt += method_cost(method, excerpts.n_prefix);
    }
    return per_excerpt * static_cast<double>(excerpts.tokens.size());
}

// The `replay` level stores only the tokens, and restores by prefilling them, so it loses nothing.
Score score_replay(const Tokens &prefix, size_t n_values, double prefill_seconds) {
    const size_t coded_bytes = entropy::encode_tokens(prefix).size();
    Score score;
    score.top1 = 1;
    score.bits_per_token = 8 * static_cast<double>(coded_bytes) / static_cast<double>(prefix.size());
    score.bits = score.bits_per_token / static_cast<double>(n_values);
    score.restore_seconds = prefill_seconds;
    return score;
}

struct MeanScores {
    std::vector<Score> by_method;
    Score replay;
};

// `n_values` is the number of values that a token has in the attention cache.
MeanScores score_excerpts(const Excerpts &excerpts, const std::vector<Method> &methods, const LlamaContext &context,
                          const ModelFacts &facts, size_t n_values, Pool &pool, Progress &progress) {
    const double share = 1 / static_cast<double>(excerpts.tokens.size());
    MeanScores means;
    means.by_method.resize(methods.size());
    for (const Tokens &excerpt : excerpts.tokens) {
        const Stopwatch prefilling;
        prefill(context, excerpt, excerpts.n_prefix, progress);
        const double prefill_seconds = prefilling.seconds();
        means.replay.add(score_replay(prefix_of(excerpt, excerpts.n_prefix), n_values, prefill_seconds), share);

        const Buffer<uint8_t> state = copy_state(context.get(), 0);
        const Trial trial(tails_in(context), state.view(), facts, excerpt, pool);
        for (size_t i = 0; i < methods.size(); ++i) {
            means.by_method[i].add(methods[i].score(trial), share);
            progress.advance(method_cost(methods[i], excerpts.n_prefix));
        }
    }
    return means;
}

// Returns the report's "results", each with how many times faster it restores than a prefill.
Json result_rows(const std::vector<Method> &methods, const MeanScores &means) {
    Json rows = Json::array();
    const auto add_row = [&](const std::string &name, const Score &score) {
        Json row = report_row(name, score);
        row["speedup"] =
            score.restore_seconds > 0 ? Json(means.replay.restore_seconds / score.restore_seconds) : Json();
        rows.push_back(std::move(row));
    };
    for (size_t i = 0; i < methods.size(); ++i) {
        add_row(methods[i].name, means.by_method[i]);
    }
    add_row("replay", means.replay);
    return rows;
}

std::string codec_back_end(const GgmlDevice *device) {
    if (device && device->is_in_use()) {
        return device->name();
    }
    return "its own CPU kernels";
}

} // namespace

Json measure(const Settings &settings, Progress progress) {
    if (settings.calibration.texts.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "no text was given to measure on");
    }
    const LlamaModel model(settings.model, settings.compute);
    const ModelFacts &facts = model.facts();
    const Excerpts excerpts = cut_excerpts(settings.calibration, model);
    const Tokens floor_tokens = prefix_of(excerpts.tokens[0], std::min(excerpts.n_prefix, kMaxFloorTokens));

    const LlamaContext context(model, model.params_for_identity(excerpts.n_prefix + kTailTokens));
    const std::optional<state::Layout> layout = probe_context(context.get(), facts).format.attention;
    if (!layout) {
        fail(KVSEQ_ERR_MODEL, "there is no loss to measure: kvseq keeps this model's state losslessly and whole");
    }
    const Methods methods(settings, model, geometry_of(facts, layout->shape));

    const double cost = scoring_cost(excerpts, methods.all) + kFloorCost * static_cast<double>(floor_tokens.size());
    progress.plan(cost);
    progress.begin("measuring", cost);
    Pool pool(settings.compute.n_threads);
    const MeanScores means =
        score_excerpts(excerpts, methods.all, context, facts, values_per_token(layout->shape), pool, progress);
    const EntropyFloor floor = measure_floor(context, floor_tokens, progress);

    return {{"results", result_rows(methods.all, means)},
            {"measured_tokens", excerpts.n_prefix},
            {"measured_texts", excerpts.tokens.size()},
            {"prefill_seconds", means.replay.restore_seconds},
            {"floor_bits_per_token", floor.surprisal},
            {"floor_coded_bits_per_token", floor.coded},
            {"back_end", model.back_end()},
            {"codec_back_end", codec_back_end(methods.device.get())},
            {"profile", methods.profile ? Json(methods.profile->id.hex()) : Json()}};
}

} // namespace kvseq::calibrate
