#include "calibrate/methods.h"

#include "base/clock.h"
#include "llama/forward.h"
#include "model/model_files.h"
#include "options/cache_types.h"

namespace kvseq::calibrate {
namespace {

// A rough cost of a draft model's prefill, for each token.
constexpr double kDraftPrefillCost = 0.5;

// Whether the time that it takes to compute side information is part of a restore's.
enum class SideTime : uint8_t { counted, not_counted };

// Scores with side information that is computed from the prefix. Copies of a scorer share the last trial's side
// information, so it is computed once for all the levels.
class SideInformationScorer {
  public:
    using Compute = std::function<state::Built(const Tokens &prefix)>;

    SideInformationScorer(codec::SideInformation::Kind kind, SideTime time, Compute compute)
        : kind_(kind), time_(time), compute_(std::move(compute)) {}

    Score operator()(const Trial &trial, codec::EncodeParams params) const {
        if (last_->tokens != trial.tokens()) {
            const Stopwatch computing;
            last_->computed = compute_(trial.prefix());
            last_->seconds = computing.seconds();
            last_->tokens = trial.tokens();
        }
        const codec::SideInformation side_information{kind_, last_->computed.kv};
        params.side_information = &side_information;
        Score score = trial.score_coded(params);
        if (time_ == SideTime::counted) {
            score.restore_seconds += last_->seconds;
        }
        return score;
    }

  private:
    struct Result {
        Tokens tokens;
        state::Built computed;
        double seconds = 0;
    };

    codec::SideInformation::Kind kind_;
    SideTime time_;
    Compute compute_;
    std::shared_ptr<Result> last_ = std::make_shared<Result>();
};

// Replaces the KV with what a store would give back for it.
void round_trip_in_place(const state::Kv &kv, const Tokens &tokens, const codec::EncodeParams &params, Pool &pool) {
    const codec::ProfileSource profiles = [&](const Digest &) { return params.profile; };
    for (uint32_t first = 0; first < kv.n_tokens; first += codec::kSegmentTokens) {
        const std::vector<codec::EncodedChunk> chunks =
            codec::encode(kv, tokens, /*earlier=*/{}, first, kv.n_tokens, params, pool);
        std::vector<codec::ChunkView> views;
        views.reserve(chunks.size());
        for (const codec::EncodedChunk &chunk : chunks) {
            views.push_back(chunk.view());
        }
        codec::decode(views, tokens, kv, profiles, pool);
    }
}

} // namespace

Methods::Methods(const Settings &settings, const LlamaModel &model, codec::Geometry geometry)
    : device(GgmlDevice::open(settings.compute)), profiles(settings.store, device), settings_(settings), model_(model),
      geometry_(std::move(geometry)), identity_(Identity::of(settings, model.facts())) {
    profile = profiles.current(identity_.profile_keys());

    for (const ggml_type type : kBaselines) {
        Method &method = all.emplace_back();
        method.name = cache_type_name(type);
        method.score = [type](const Trial &trial) { return trial.score_requantized(type); };
    }

    Variant linear;
    linear.profile = profile;
    linear.scorer = [](const Trial &trial, const codec::EncodeParams &params) { return trial.score_coded(params); };
    add_level(Level::lossless, linear);
    add_lossy_levels(linear);

    if (!settings.draft_model.empty() || settings.cache.predictor == Predictor::draft) {
        draft_model_.emplace(settings.for_draft_model().model, settings.compute);
    }
    if (settings.cache.predictor == Predictor::topk) {
        add_topk_levels();
    } else if (draft_model_) {
        add_draft_levels(*draft_model_);
    }
}

void Methods::add_level(Level level, const Variant &variant) {
    const std::optional<double> kl = level == Level::kl ? settings_.cache.kl : std::nullopt;
    codec::EncodeParams params;
    params.level = level;
    params.geometry = geometry_;
    use_profile(params, variant.profile, kl);

    Method &method = all.emplace_back();
    method.name = kl ? join("kl ", *kl, variant.suffix) : join(name_of(level), variant.suffix);
    method.score = [params, scorer = variant.scorer](const Trial &trial) { return scorer(trial, params); };
}

void Methods::add_lossy_levels(const Variant &variant) {
    add_level(Level::high, variant);
    all.back().cost = variant.cost; // The first level computes the side information, and the others reuse it.
    add_level(Level::compact, variant);
    if (settings_.cache.kl) {
        add_level(Level::kl, variant);
    }
}

void Methods::add_topk_levels() {
    if (!profile) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL` first");
    }
    const uint32_t top_k = settings_.cache.top_k;
    const auto expected_kv = [this, top_k](const Tokens &prefix) {
        const LlamaModel &proposer = draft_model_ ? *draft_model_ : model_;
        return compute_expected_kv(model_, proposer, prefix, top_k);
    };

    Variant topk;
    topk.suffix = join(", topk ", top_k);
    topk.profile = profile;
    topk.scorer = SideInformationScorer(codec::SideInformation::Kind::expected, SideTime::counted, expected_kv);
    topk.cost = top_k + 1;
    add_lossy_levels(topk);
}

void Methods::add_draft_levels(const LlamaModel &draft_model) {
    // A profile that the user names is for the linear predictor, so these two come from the folder.
    const Settings draft_settings = settings_.for_draft_model();
    Profiles installed(draft_settings.store, device);
    const Digest draft_weights = FileDigests(settings_.store.open()).of(settings_.draft_model);
    const ProfilePointer pair_profile = installed.current(identity_.profile_keys(draft_weights));
    if (!pair_profile) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL -md DRAFT` first");
    }

    // In the first variant, each restore prefills the draft model.
    const auto computed_kv = [&draft_model](const Tokens &prefix) { return compute_kv(draft_model, prefix); };
    Variant recomputed;
    recomputed.suffix = ", draft";
    recomputed.profile = pair_profile;
    recomputed.scorer = SideInformationScorer(codec::SideInformation::Kind::draft, SideTime::counted, computed_kv);
    recomputed.cost = kDraftPrefillCost;
    add_lossy_levels(recomputed);

    // In the second, the host stores and restores the draft model's KV anyway, at `high`. So neither the bytes nor the
    // time of that are counted.
    codec::EncodeParams draft_params;
    draft_params.level = Level::high;
    draft_params.geometry = pair_profile->draft;
    use_profile(draft_params, installed.current(Identity::of(draft_settings, draft_model.facts()).profile_keys()));
    const int n_threads = settings_.compute.n_threads;
    const auto restored_kv = [&draft_model, draft_params, n_threads](const Tokens &prefix) {
        state::Built computed = compute_kv(draft_model, prefix);
        Pool pool(n_threads);
        round_trip_in_place(computed.kv, prefix, draft_params, pool);
        return computed;
    };
    Variant stored = recomputed;
    stored.suffix = ", stored draft";
    stored.scorer = SideInformationScorer(codec::SideInformation::Kind::draft, SideTime::not_counted, restored_kv);
    add_lossy_levels(stored);
}

} // namespace kvseq::calibrate
