#include "calibrate/automatic/automatic.h"

#include "base/log.h"
#include "calibrate/automatic/stored_text.h"
#include "calibrate/automatic/transformer.h"
#include "calibrate/common/fit.h"
#include "calibrate/common/resources.h"
#include "calibrate/common/steps.h"
#include "model/model_files.h"
#include "options/parse.h"
#include "store/raw_tier.h"

#include <iomanip>
#include <thread>

namespace kvseq::calibrate {
namespace {

// The shorter prefix is for a sample that will not get any larger.
constexpr uint32_t kLongPrefix = 2048;
constexpr uint32_t kShortPrefix = 1024;
// Prose has twice as many different tokens in a sample. Text with fewer, such as digits, says little of other text.
constexpr size_t kMinDistinctTokens = 800;

// llama.cpp rounds its activations, and a cache may be quantized, which leaves a mismatch of up to 0.2. A model that
// computes something else has one near 1.
constexpr double kMaxMismatch = 0.4;
constexpr uint32_t kMismatchTokens = 32;

// One host's prompts are less varied than the text that `kvseq calibrate` writes, and the profile will meet others.
constexpr double kStepShare = 0.8;
// A profile is fitted again once new text takes this many times the bits that its check showed.
constexpr double kMaxRateGrowth = 1.5;
constexpr double kRetrySeconds = 24 * 3600;

// Returns the raw chunks that have been used since the last calibration, or none if no calibration can be due.
std::vector<store::Row> unseen_chunks(const CacheResources &resources, const StoredModel &model) {
    const std::optional<Path> profile = resources.profiles.newest_file_for(model.profile_key);
    const bool has_failed = model.last_result > CalibrationResult::succeeded;
    if (!model.is_plain() || (profile && !ProfileOrigin::of(*profile).is_automatic) ||
        (has_failed && resources.store.config().clock() < model.last_result_time + kRetrySeconds)) {
        return {};
    }
    std::vector<store::Row> chunks;
    for (const store::Row &chunk : model.raw_chunks_to_fit_on) {
        if (!profile || chunk.last_used > model.last_result_time) {
            chunks.push_back(chunk);
        }
    }
    return chunks;
}

std::optional<Sample> choose_best_sample(const store::Store &store, const CalibrationRequest &request,
                                         const std::vector<store::Row> &chunks) {
    const ModelFacts facts = ModelFacts::read(request.model_file, RopeOptions());
    const std::optional<GgufFile::Tensor> embeddings = ModelWeights(request.model_file).tensor(DenseModel::kEmbeddings);
    const size_t min_distinct = std::min(kMinDistinctTokens, embeddings ? embeddings->rows / 8 : 0);
    const store::RawTier tier = store::RawTier::of(store);
    const bool fits_long = facts.trained_context >= kLongPrefix + kTailTokens;
    if (std::optional<Sample> sample =
            fits_long ? choose_sample(store, chunks, kLongPrefix, min_distinct) : std::nullopt) {
        return sample;
    }
    const bool may_grow = fits_long && !request.is_last_chance && 2 * tier.bytes() < tier.max_bytes();
    return may_grow ? std::nullopt : choose_sample(store, chunks, kShortPrefix, min_distinct);
}

// Only one process at a time gets it.
std::unique_ptr<Workspace> open_workspace(const Profiles &profiles, const CalibrationRequest &request,
                                          Progress &progress) {
    const Digest job = digest(join(KVSEQ_VERSION, request.model.profile_key.hex()));
    while (true) {
        try {
            return std::make_unique<Workspace>(automatic_workspaces(profiles.folder()), job);
        } catch (const Error &error) {
            if (error.status() != KVSEQ_ERR_BUSY || !request.is_last_chance) {
                throw;
            }
        }
        progress.begin("waiting for another process's calibration", 0);
        progress.advance(0);
        std::this_thread::sleep_for(as_duration(0.2));
    }
}

class AutomaticCalibration {
  public:
    AutomaticCalibration(CacheResources &resources, const CalibrationRequest &request, const Sample &sample,
                         const Workspace &workspace, Pool &pool, Progress &progress)
        : resources_(resources), request_(request), sample_(sample), workspace_(workspace), pool_(pool),
          progress_(progress), facts_(ModelFacts::read(request.model_file, RopeOptions())),
          text_(resources, sample.fitted.front().back(), pool), geometry_(text_.description().geometry),
          transformer_(request.model_file, facts_, geometry_, pool),
          dims_(ProfileDims::for_model(geometry_, transformer_.model().n_weights)) {}

    CalibrationResult run() {
        require_memory();
        const ProfilePointer present = current_profile();
        if (present && (!present->is_automatic() || !has_rate_grown(present))) {
            return CalibrationResult::succeeded;
        }
        require_same_kv();

        const auto n_fitted = static_cast<double>(sample_.fitted.size());
        const double token_cost = fitting_cost(dims_, geometry_, transformer_.model().n_weights);
        const double checking_cost = steps_cost(sample_.held_out.size(), sample_.n_prefix);
        progress_.plan(n_fitted * (kGradientCost + token_cost * sample_.n_prefix) + checking_cost);
        const auto profile = std::make_shared<codec::Profile>(fit(token_cost));

        progress_.begin("measuring fidelity", checking_cost);
        profile->automatic_bits = check(profile);
        if (!profile->is_automatic()) {
            warn("the profile that was fitted on the stored prompts of ", facts_.name, " failed its check");
            return CalibrationResult::failed;
        }
        install(*profile, present);
        return CalibrationResult::succeeded;
    }

  private:
    ProfilePointer current_profile() const {
        return resources_.profiles.newest_in_folder(text_.description().profile_keys);
    }

    // Of all the passages, this has the least before it, all of which must be read to continue it.
    Passage earliest_passage() const {
        std::vector<Passage> passages = sample_.all_passages();
        const auto rank = [](const Passage &passage) {
            return std::pair(passage.size() < kMismatchTokens, passage.first);
        };
        return *std::min_element(passages.begin(), passages.end(),
                                 [&](const Passage &a, const Passage &b) { return rank(a) < rank(b); });
    }

    // A host must not be driven into swap for this, so half of the free memory is left to it.
    void require_memory() const {
        const DenseModel &model = transformer_.model();
        const size_t n_tokens = sample_.fitted.size() * sample_.n_prefix;
        const uint64_t states =
            std::max<size_t>(n_tokens, earliest_passage().first) * text_.description().shape.token_bytes();
        const uint64_t logits = (sample_.held_out.size() + 2) * kTailTokens * model.head.n_outputs * sizeof(float);
        const uint64_t passes = activation_bytes(model.final_norm.size() * model.blocks.size()) + logits;
        const uint64_t needed = states + std::max(passes, fitting_bytes(dims_, geometry_, n_tokens));
        if (needed > available_memory() / (request_.is_last_chance ? 1 : 2)) {
            fail(KVSEQ_ERR_MEMORY, "too little memory is free for the ", format_size(static_cast<double>(needed)),
                 " that it takes");
        }
    }

    bool has_rate_grown(const ProfilePointer &profile) const {
        codec::EncodeParams params;
        params.level = Level::high;
        params.ends = {0, sample_.n_prefix};
        params.rate_rules.finer_short_prefix = false; // as in the check
        use_profile(params, profile);
        uint64_t bytes = 0;
        for (const Document &document : text_.read_documents(sample_.held_out, sample_.n_prefix)) {
            bytes += codec::payload_bytes(
                codec::encode(document.kv, document.tokens, /*earlier=*/{}, 0, sample_.n_prefix, params, pool_));
        }
        const size_t n_values = sample_.held_out.size() * sample_.n_prefix * geometry_.n_values();
        return 8 * static_cast<double>(bytes) / static_cast<double>(n_values) >
               kMaxRateGrowth * profile->automatic_bits;
    }

    void require_same_kv() const {
        const Passage passage = earliest_passage();
        const StoredText::Excerpt excerpt = text_.read(passage.chunk, {0, passage.first + kMismatchTokens});
        const Tokens tail(excerpt.tokens.begin() + passage.first, excerpt.tokens.end());
        const double mismatch = transformer_.mismatch(excerpt.state.kv, passage.first, tail);
        if (mismatch > kMaxMismatch) {
            fail(KVSEQ_ERR_MODEL, "its architecture is not one that kvseq computes");
        }
    }

    codec::Profile fit(double token_cost) const {
        const std::vector<Document> documents = text_.read_documents(sample_.fitted, sample_.n_prefix);
        const auto n_documents = static_cast<double>(documents.size());
        progress_.begin("measuring sensitivity", n_documents * kGradientCost);
        const auto sample_gradient = [&](const Document &document, const Tokens &tail, uint32_t seed,
                                         const GradientSink &sink) {
            transformer_.sample_gradient(document.kv, tail, seed, sink);
        };
        const Sensitivity sensitivity = measure_sensitivity({geometry_, /*window=*/0, documents, /*n_tails=*/1},
                                                            sample_gradient, workspace_, pool_, progress_);

        progress_.begin("fitting", n_documents * token_cost * sample_.n_prefix);
        const double kl_per_value = expected_high_kl(sensitivity.q5_kl) / static_cast<double>(geometry_.n_values());
        return fit_profile(geometry_, /*draft_geometry=*/{}, dims_, sensitivity, kl_per_value, documents, token_cost,
                           pool_, progress_, &workspace_);
    }

    // Sets the profile's steps. Returns the bits per value at `high`, or 0 unless both levels keep their promises.
    float check(const std::shared_ptr<codec::Profile> &profile) const {
        const std::vector<Document> documents = text_.read_documents(sample_.held_out, sample_.n_prefix);
        const HeldOutTrials trials(tails_of(transformer_), facts_, documents, pool_, progress_, &workspace_);
        const Json rows =
            set_steps(profile, kStepShare * step_share_for(sample_.fitted.size() * sample_.n_prefix), trials);
        for (const Json &row : rows) {
            if (row.at("level") == name_of(Level::high) && profile->fidelity.compact_step > 0) {
                return row.at("bits_per_value");
            }
        }
        return 0;
    }

    // The newest profile is the current one, so this must not follow one that the user has made meanwhile.
    void install(codec::Profile &profile, const ProfilePointer &replaced) const {
        const ProfilePointer present = current_profile();
        if (present && (!replaced || present->id != replaced->id)) {
            return;
        }
        if (FileDigests(resources_.store.without_waiting()).of(request_.model_file).hex() !=
            request_.model.identity.value("weights", "")) {
            fail(KVSEQ_ERR_MODEL, "its file has changed");
        }
        profile.key = request_.model.profile_key;
        profile.model_name = facts_.name;
        profile.is_private = true;
        check_stop(&resources_.is_closed);
        resources_.profiles.install(profile);
        note("calibrated ", facts_.name, " on its stored prompts: `high` now takes about ", std::setprecision(2),
             profile.automatic_bits, " bits per value");
    }

    CacheResources &resources_;
    const CalibrationRequest &request_;
    const Sample &sample_;
    const Workspace &workspace_;
    Pool &pool_;
    Progress &progress_;
    const ModelFacts facts_;
    const StoredText text_;
    const codec::Geometry &geometry_;
    const Transformer transformer_;
    const ProfileDims dims_;
};

// The workspace's results belong to the sample that it keeps.
Sample resumed_or_new(const store::Store &store, const Workspace &workspace, Sample fresh) {
    const char *const name = "sample";
    if (const std::optional<Bytes> kept = workspace.find(name)) {
        if (Sample sample = Sample::read(*kept); sample.is_intact(store)) {
            return sample;
        }
    }
    workspace.clear();
    workspace.put(name, fresh.write());
    return fresh;
}

} // namespace

void calibrate_if_due(CacheResources &resources, const CalibrationRequest &request, Pool &pool, Progress &progress) {
    const store::Store store = resources.store.until(resources.is_closed);
    const StoredModel &model = request.model;
    const std::optional<Path> profile_before = resources.profiles.newest_file_for(model.profile_key);
    const std::vector<store::Row> chunks = unseen_chunks(resources, model);
    if (store::count_tokens(chunks) < min_sample_tokens(kShortPrefix)) {
        return;
    }
    std::optional<Sample> fresh = choose_best_sample(store, request, chunks);
    if (!fresh) {
        return;
    }

    const std::unique_ptr<Workspace> workspace = open_workspace(resources.profiles, request, progress);
    if (resources.profiles.newest_file_for(model.profile_key) != profile_before) {
        workspace->discard(); // Another process has done it.
        return;
    }
    const Sample sample = resumed_or_new(store, *workspace, std::move(*fresh));
    CalibrationResult result = CalibrationResult::unsupported;
    try {
        result = AutomaticCalibration(resources, request, sample, *workspace, pool, progress).run();
    } catch (const Error &error) {
        if (error.status() != KVSEQ_ERR_MODEL) {
            throw;
        }
        note(model.name, " cannot be calibrated automatically, since ", error.what(),
             "; `kvseq calibrate -m MODEL` makes its entries about five times smaller");
    }
    workspace->discard();
    model.record_result(store, result);
}

} // namespace kvseq::calibrate
