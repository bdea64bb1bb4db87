#include "calibrate/methods.h"

#include "calibrate/steps.h"
#include "llama/forward.h"
#include "model/geometry.h"

namespace kvseq::calibrate {
namespace {

// Makes each window's hint once, and counts its time into every restore.
auto hinted(codec::Hint::Kind kind, const std::function<host::Computed(const Trial &, double &seconds)> &make) {
    struct Made {
        Tokens tokens;
        host::Computed computed;
        double seconds = 0;
    };
    return [=, made = std::make_shared<Made>()](const Trial &trial, codec::Recipe recipe) {
        if (std::exchange(made->tokens, trial.tokens()) != trial.tokens()) {
            const Stopwatch making;
            double seconds = -1;
            made->computed = make(trial, seconds);
            made->seconds = seconds < 0 ? making.seconds() : seconds;
        }
        const codec::Hint hint{kind, made->computed.kv};
        recipe.hint = &hint;
        Score score = trial.score_coded(recipe);
        score.restore_seconds += made->seconds;
        return score;
    };
}

} // namespace

Methods::Methods(const host::Settings &settings, const host::Model &model, codec::Geometry geometry)
    : profiles(settings), settings_(settings), model_(model), geometry_(std::move(geometry)),
      identity_(host::Identity::of(settings, model.facts())) {
    profile = profiles.current(identity_.profile_keys());
    for (const ggml_type type : kBaselines) {
        all.push_back(
            {host::cache_type_name(type), [type](const Trial &trial) { return trial.score_requantized(type); }});
    }
    add_levels(
        "", profile, [](const Trial &trial, const codec::Recipe &recipe) { return trial.score_coded(recipe); }, 0);
    if (!settings.draft.empty() || settings.predictor == host::Predictor::draft) {
        draft_.emplace(settings.of_draft(), false);
    }
    if (settings.predictor == host::Predictor::topk) {
        add_topk();
    } else if (draft_) {
        add_draft();
    }
}

void Methods::add_levels(const std::string &suffix, const host::ProfilePointer &with, const Coder &coder, double cost) {
    const auto add = [&](const std::string &name, Level level, std::optional<double> kl) {
        codec::Recipe recipe{level, nullptr, 0, geometry_};
        host::use_profile(recipe, with, kl);
        all.push_back(
            {name + suffix, [=](const Trial &trial) { return coder(trial, recipe); }, std::exchange(cost, 0)});
    };
    for (const Level level : {Level::lossless, Level::high, Level::compact}) {
        if (level != Level::lossless || suffix.empty()) {
            add(name_of(level), level, std::nullopt);
        }
    }
    if (settings_.kl) {
        add(join("kl ", *settings_.kl), Level::kl, settings_.kl);
    }
}

void Methods::add_topk() {
    if (!profile) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL` first");
    }
    const auto expect = [this](const Trial &trial, double &) {
        return host::expected_kv(model_, draft_ ? *draft_ : model_, trial.prefix(), settings_.top_k);
    };
    add_levels(join(", topk ", settings_.top_k), profile, hinted(codec::Hint::Kind::expected, expect),
               settings_.top_k + 1);
}

void Methods::add_draft() {
    host::Profiles installed(settings_.of_draft());
    const Digest weights = host::gguf_digest(settings_.store(), settings_.draft);
    const host::ProfilePointer mapped = installed.current(identity_.profile_keys(weights));
    if (!mapped) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL -md DRAFT` first");
    }
    const auto recompute = [this](const Trial &trial, double &) { return host::prefill(*draft_, trial.prefix()); };
    add_levels(", draft", mapped, hinted(codec::Hint::Kind::draft, recompute), 0.5);

    // Where the draft is stored and restored anyway, neither its bytes nor its time are the target's.
    codec::Recipe recipe{Level::high, nullptr, 0, mapped->draft};
    host::use_profile(recipe,
                      installed.current(host::Identity::of(draft_->settings(), draft_->facts()).profile_keys()));
    const auto reconstruct = [this, recipe](const Trial &trial, double &seconds) {
        host::Computed computed = host::prefill(*draft_, trial.prefix());
        Pool pool(settings_.n_threads);
        for (uint32_t at = 0; at < computed.kv.n_tokens; at += codec::kSegmentTokens) {
            const auto chunks = codec::encode(computed.kv, trial.prefix(), {}, at, computed.kv.n_tokens, recipe, pool);
            std::vector<codec::Piece> pieces(chunks.size());
            std::transform(chunks.begin(), chunks.end(), pieces.begin(), std::mem_fn(&codec::Coded::piece));
            codec::decode(pieces, trial.prefix(), computed.kv, [&](const Digest &) { return recipe.profile; }, pool);
        }
        seconds = 0;
        return computed;
    };
    add_levels(", stored draft", mapped, hinted(codec::Hint::Kind::draft, reconstruct), 0.5);
}

} // namespace kvseq::calibrate
