#include "calibrate/methods.h"

#include "calibrate/steps.h"
#include "llama/forward.h"
#include "model/geometry.h"
#include "model/model_files.h"
#include "model/profiles.h"
#include "options/cache_types.h"

namespace kvseq::calibrate {
namespace {

// Makes each window's hint once, and counts its time into every restore.
auto hinted(codec::SideInformation::Kind kind,
            const std::function<state::Built(const Trial &, double &seconds)> &make) {
    struct Made {
        Tokens tokens;
        state::Built computed;
        double seconds = 0;
    };
    return [=, made = std::make_shared<Made>()](const Trial &trial, codec::EncodeParams encode_params) {
        if (std::exchange(made->tokens, trial.tokens()) != trial.tokens()) {
            const Stopwatch making;
            double seconds = -1;
            made->computed = make(trial, seconds);
            made->seconds = seconds < 0 ? making.seconds() : seconds;
        }
        const codec::SideInformation side_information{kind, made->computed.kv};
        encode_params.side_information = &side_information;
        Score score = trial.score_coded(encode_params);
        score.restore_seconds += made->seconds;
        return score;
    };
}

} // namespace

Methods::Methods(const Settings &settings, const LlamaModel &model, codec::Geometry geometry)
    : device(GgmlDevice::open(settings.compute)), profiles(settings.store, device), settings_(settings), model_(model),
      geometry_(std::move(geometry)), identity_(Identity::of(settings, model.facts())) {
    profile = profiles.current(identity_.profile_keys());
    for (const ggml_type type : kBaselines) {
        all.push_back({cache_type_name(type), [type](const Trial &trial) { return trial.score_requantized(type); }});
    }
    add_levels(
        "", profile,
        [](const Trial &trial, const codec::EncodeParams &encode_params) { return trial.score_coded(encode_params); },
        0);
    if (!settings.draft_model.empty() || settings.cache.predictor == Predictor::draft) {
        draft_.emplace(settings.for_draft_model().model, settings.compute);
    }
    if (settings.cache.predictor == Predictor::topk) {
        add_topk();
    } else if (draft_) {
        add_draft();
    }
}

void Methods::add_levels(const std::string &suffix, const ProfilePointer &with, const Coder &coder, double cost) {
    const auto add = [&](const std::string &name, Level level, std::optional<double> kl) {
        codec::EncodeParams encode_params{level, nullptr, 0, geometry_};
        use_profile(encode_params, with, kl);
        all.push_back(
            {name + suffix, [=](const Trial &trial) { return coder(trial, encode_params); }, std::exchange(cost, 0)});
    };
    for (const Level level : {Level::lossless, Level::high, Level::compact}) {
        if (level != Level::lossless || suffix.empty()) {
            add(name_of(level), level, std::nullopt);
        }
    }
    if (settings_.cache.kl) {
        add(join("kl ", *settings_.cache.kl), Level::kl, settings_.cache.kl);
    }
}

void Methods::add_topk() {
    if (!profile) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL` first");
    }
    const auto expect = [this](const Trial &trial, double &) {
        return compute_expected_kv(model_, draft_ ? *draft_ : model_, trial.prefix(), settings_.cache.top_k);
    };
    add_levels(join(", topk ", settings_.cache.top_k), profile, hinted(codec::SideInformation::Kind::expected, expect),
               settings_.cache.top_k + 1);
}

void Methods::add_draft() {
    Profiles installed(settings_.for_draft_model().store, device);
    const Digest weights = FileDigests(settings_.store.open()).of(settings_.draft_model);
    const ProfilePointer mapped = installed.current(identity_.profile_keys(weights));
    if (!mapped) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL -md DRAFT` first");
    }
    const auto recompute = [this](const Trial &trial, double &) { return compute_kv(*draft_, trial.prefix()); };
    add_levels(", draft", mapped, hinted(codec::SideInformation::Kind::draft, recompute), 0.5);

    // Where the draft is stored and restored anyway, neither its bytes nor its time are the target's.
    codec::EncodeParams encode_params{Level::high, nullptr, 0, mapped->draft};
    use_profile(encode_params, installed.current(Identity::of(settings_.for_draft_model(), draft_->facts()).profile_keys()));
    const auto reconstruct = [this, encode_params](const Trial &trial, double &seconds) {
        state::Built computed = compute_kv(*draft_, trial.prefix());
        Pool pool(settings_.compute.n_threads);
        for (uint32_t at = 0; at < computed.kv.n_tokens; at += codec::kSegmentTokens) {
            const auto chunks =
                codec::encode(computed.kv, trial.prefix(), {}, at, computed.kv.n_tokens, encode_params, pool);
            std::vector<codec::ChunkView> pieces(chunks.size());
            std::transform(chunks.begin(), chunks.end(), pieces.begin(), std::mem_fn(&codec::EncodedChunk::view));
            codec::decode(
                pieces, trial.prefix(), computed.kv, [&](const Digest &) { return encode_params.profile; }, pool);
        }
        seconds = 0;
        return computed;
    };
    add_levels(", stored draft", mapped, hinted(codec::SideInformation::Kind::draft, reconstruct), 0.5);
}

} // namespace kvseq::calibrate
