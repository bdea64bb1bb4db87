#include "calibrate/measure.h"

#include "calibrate/steps.h"
#include "host/identity.h"
#include "host/probe.h"
#include "host/profiles.h"
#include "host/text.h"
#include "host/values.h"

namespace kvseq::calibrate {
namespace {

constexpr size_t kDefaultPrefix = 2048, kShortestPrefix = 144; // the quotation must fit in it
constexpr size_t kMostWindows = 3;                             // of one text

// Stretches of the texts, each a prefix of `n_prefix` tokens, which this may lower, and what follows.
std::vector<Tokens> cut_windows(const host::Settings &settings, const host::Model &model, size_t &n_prefix) {
    std::vector<Tokens> texts;
    for (const Path &path : settings.texts) {
        texts.push_back(model.tokenize(host::read_text(path)));
        const size_t least = (settings.n_tokens ? n_prefix : kShortestPrefix) + kNextTokens;
        if (texts.back().size() < least) {
            fail(KVSEQ_ERR_ARGUMENT, path.string(), " is too short: it has ", texts.back().size(),
                 " tokens, and measuring needs ", least);
        }
        n_prefix = std::min(n_prefix, texts.back().size() - kNextTokens);
    }
    const bool opens = host::api().llama_vocab_get_add_bos(model.vocabulary());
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

Json measure(const host::Settings &settings, Progress progress) {
    if (settings.texts.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "no text was given to measure on");
    }
    const host::Model model(settings, false);
    const host::ModelFacts facts =
        host::ModelFacts::read(settings.model, settings.rope_freq_base, settings.rope_freq_scale);
    const size_t tail = kNextTokens + kQuoteTokens, context = settings.n_ctx ? settings.n_ctx : model.trained_context();
    size_t n_prefix =
        settings.n_tokens ? settings.n_tokens : std::min(kDefaultPrefix, context - std::min(context, tail));
    if (n_prefix < kShortestPrefix || n_prefix + tail > context) {
        fail(KVSEQ_ERR_ARGUMENT, "cannot measure with ", n_prefix, " tokens: it takes at least ", kShortestPrefix,
             ", and ", tail, " more within the context of ", context);
    }
    const std::vector<Tokens> windows = cut_windows(settings, model, n_prefix);

    const host::ProfilePointer profile =
        host::Profiles(settings).current(host::Identity(settings, facts).profile_key());
    std::vector<std::pair<std::string, codec::Recipe>> recipes;
    for (const Level level : {Level::lossless, Level::high, Level::compact}) {
        recipes.emplace_back(name_of(level), codec::Recipe{level, nullptr, 0, host::geometry_of(facts)});
        host::use_profile(recipes.back().second, profile);
    }
    if (settings.kl) {
        recipes.emplace_back(join("kl ", *settings.kl), recipes.back().second);
        host::use_profile(recipes.back().second, profile, settings.kl);
    }

    const host::Runner runner(model, model.context_params(n_prefix + tail));
    if (!host::Probe(runner.get()).layout) {
        fail(KVSEQ_ERR_MODEL, "there is no loss to measure: kvseq keeps this model's state losslessly and whole");
    }
    Pool pool(settings.n_threads);
    std::vector<Score> scores(kBaselines.size() + recipes.size());
    const double trial_cost = kTailCost * tail, share = 1 / static_cast<double>(windows.size());
    const double units = (static_cast<double>(n_prefix) + trial_cost * static_cast<double>(scores.size())) / share;
    progress.plan(units);
    progress.begin("measuring", units);
    double prefill_seconds = 0;
    for (const Tokens &window : windows) {
        const Stopwatch prefilling;
        prefill(runner, window, n_prefix, progress);
        prefill_seconds += share * prefilling.seconds();
        const Buffer<uint8_t> state = host::copy_state(runner.get(), 0);
        const Trial trial(runner, state.view(), window, pool);
        for (size_t i = 0; i < scores.size(); ++i) {
            scores[i].add(i < kBaselines.size() ? trial.score_requantized(kBaselines[i])
                                                : trial.score_coded(recipes[i - kBaselines.size()].second),
                          share);
            progress.advance(trial_cost);
        }
    }

    Json results = Json::array();
    for (size_t i = 0; i < scores.size(); ++i) {
        const bool baseline = i < kBaselines.size();
        results.push_back(describe(
            baseline ? host::cache_type_name(kBaselines[i]) : recipes[i - kBaselines.size()].first, scores[i]));
        results.back()["speedup"] = baseline ? Json() : Json(prefill_seconds / scores[i].restore_seconds);
    }
    return {{"results", results},
            {"measured_tokens", n_prefix},
            {"measured_texts", windows.size()},
            {"prefill_seconds", prefill_seconds},
            {"profile", profile ? Json(profile->id.hex()) : Json()}};
}

} // namespace kvseq::calibrate
