#include "calibrate/measure.h"

#include "base/text.h"
#include "calibrate/floor.h"
#include "calibrate/methods.h"
#include "calibrate/steps.h"
#include "entropy/token_trie.h"
#include "llama/probe.h"
#include "model/geometry.h"
#include "model/ggml_types.h"

namespace kvseq::calibrate {
namespace {

constexpr size_t kDefaultPrefix = 2048, kShortestMeasured = 144; // the quotation must fit in it
constexpr size_t kFloorTokens = 1024;                            // they are evaluated one at a time, twice
constexpr size_t kMostWindows = 3;                               // of one text

// Stretches of the texts, each a prefix of `n_prefix` tokens, which this may lower, and what follows.
std::vector<Tokens> cut_windows(const Settings &settings, const LlamaModel &model, size_t &n_prefix) {
    std::vector<Tokens> texts;
    for (const Path &path : settings.calibration.texts) {
        texts.push_back(model.tokenizer().tokenize_start(read_text(path), kMostWindows * (n_prefix + kNextTokens)));
        const size_t least = (settings.calibration.n_tokens ? n_prefix : kShortestMeasured) + kNextTokens;
        if (texts.back().size() < least) {
            fail(KVSEQ_ERR_ARGUMENT, path.string(), " is too short: it has ", texts.back().size(),
                 " tokens, and measuring needs ", least);
        }
        n_prefix = std::min(n_prefix, texts.back().size() - kNextTokens);
    }
    const bool opens = libllama().llama_vocab_get_add_bos(model.vocabulary());
    const size_t length = n_prefix + kNextTokens;
    std::vector<Tokens> windows;
    for (const Tokens &text : texts) {
        for (size_t at = 0; at + length <= std::min(text.size(), kMostWindows * length); at += length) {
            windows.emplace_back(&text[at], &text[at] + length);
            windows.back()[0] = opens ? text[0] : text[at];
        }
    }
    return windows;
}

} // namespace

Json measure(const Settings &settings, Progress progress) {
    if (settings.calibration.texts.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "no text was given to measure on");
    }
    const LlamaModel model(settings.model, settings.compute);
    const ModelFacts facts = model.facts();
    const size_t context = settings.model.context.n_ctx ? settings.model.context.n_ctx : model.trained_context();
    size_t n_prefix = settings.calibration.n_tokens
                          ? settings.calibration.n_tokens
                          : std::min(kDefaultPrefix, context - std::min(context, kTailTokens));
    if (n_prefix < kShortestMeasured || n_prefix + kTailTokens > context) {
        fail(KVSEQ_ERR_ARGUMENT, "cannot measure with ", n_prefix, " tokens: it takes at least ", kShortestMeasured,
             ", and ", kTailTokens, " more within the context of ", context);
    }
    const std::vector<Tokens> windows = cut_windows(settings, model, n_prefix);
    const LlamaContext runner(model, model.params_for_identity(n_prefix + kTailTokens));
    const auto layout = probe_context(runner.get(), facts).format.attention;
    if (!layout) {
        fail(KVSEQ_ERR_MODEL, "there is no loss to measure: kvseq keeps this model's state losslessly and whole");
    }
    const Methods methods(settings, model, geometry_of(facts, layout->shape));

    const Tokens opening = first_of(windows[0], std::min(n_prefix, kFloorTokens));
    const auto length = static_cast<double>(n_prefix), share = 1 / static_cast<double>(windows.size());
    double units = length / share + kFloorCost * static_cast<double>(opening.size());
    for (const Method &method : methods.all) {
        units += (kTailCost * kTailTokens + method.cost * length) / share;
    }
    progress.plan(units);
    progress.begin("measuring", units);
    Pool pool(settings.compute.n_threads);
    std::vector<Score> scores(methods.all.size());
    Score replay;
    for (const Tokens &window : windows) {
        const Stopwatch prefilling;
        prefill(runner, window, n_prefix, progress);
        const double seconds = prefilling.seconds();
        const double bits = 8 * static_cast<double>(entropy::encode_tokens(first_of(window, n_prefix)).size()) / length;
        replay.add({0, 0, 1, bits / static_cast<double>(values_per_token(layout->shape)), bits, seconds}, share);
        const Buffer<uint8_t> state = copy_state(runner.get(), 0);
        const Trial trial(runner, state.view(), facts, window, pool);
        for (size_t i = 0; i < scores.size(); ++i) {
            scores[i].add(methods.all[i].score(trial), share);
            progress.advance(kTailCost * kTailTokens + methods.all[i].cost * length);
        }
    }
    const Floor floor = measure_floor(runner, opening, progress);

    const auto &device = methods.device;
    Json results = Json::array();
    scores.push_back(replay); // the prefill that all others are compared with
    for (size_t i = 0; i < scores.size(); ++i) {
        results.push_back(describe(i < methods.all.size() ? methods.all[i].name : "replay", scores[i]));
        const double seconds = scores[i].restore_seconds;
        results.back()["speedup"] = seconds > 0 ? Json(replay.restore_seconds / seconds) : Json();
    }
    return {{"results", results},
            {"measured_tokens", n_prefix},
            {"measured_texts", windows.size()},
            {"prefill_seconds", replay.restore_seconds},
            {"floor_bits_per_token", floor.surprisal},
            {"floor_coded_bits_per_token", floor.coded},
            {"back_end", model.back_end()},
            {"codec_back_end", device && device->is_in_use() ? device->name() : "its own CPU kernels"},
            {"profile", methods.profile ? Json(methods.profile->id.hex()) : Json()}};
}

} // namespace kvseq::calibrate
