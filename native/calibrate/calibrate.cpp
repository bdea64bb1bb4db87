#include "calibrate/calibrate.h"

#include "base/log.h"
#include "base/text.h"
#include "calibrate/adoption.h"
#include "calibrate/cache_geometries.h"
#include "calibrate/common/fit.h"
#include "calibrate/common/resources.h"
#include "calibrate/common/sensitivity.h"
#include "calibrate/common/steps.h"
#include "calibrate/context_trial.h"
#include "calibrate/corpus.h"
#include "calibrate/fisher.h"
#include "calibrate/plan.h"
#include "llama/device.h"
#include "llama/forward.h"
#include "model/identity.h"
#include "model/model_files.h"
#include "model/profiles.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

// Returns the tokens of all the files, one after another.
Tokens read_user_text(const std::vector<Path> &paths, const LlamaTokenizer &tokenizer) {
    Tokens text;
    for (const Path &path : paths) {
        const Tokens tokens = tokenizer.tokenize_part(read_text(path));
        if (tokens.empty()) {
            fail(KVSEQ_ERR_FORMAT, path.string(), " is empty");
        }
        text.insert(text.end(), tokens.begin(), tokens.end());
    }
    return text;
}

// The model to calibrate, loaded and probed.
struct LoadedModels {
    const LlamaModel model;
    std::optional<LlamaModel> draft_model;
    CacheGeometries caches;

    size_t n_prefix = 0;                     // the tokens of each document that are prefilled
    llama_context_params measuring_params{}; // Fidelity is measured with the user's own settings.
    llama_context_params fitting_params{};

    Digest linear_key; // of the profile for the linear predictor
    Digest draft_key;  // of the profile for the draft predictor, if there is a draft model

    explicit LoadedModels(const Settings &settings) : model(settings.model, settings.compute) {
        const uint32_t n_ctx = settings.model.context.n_ctx;
        n_prefix = choose_prefix_length(n_ctx != 0 ? n_ctx : model.trained_context());
        measuring_params = model.params_for_identity(n_prefix + kTailTokens);
        const Identity identity = Identity::of(settings, model.facts());
        linear_key = identity.profile_key();

        fitting_params = FisherSampler::params_for_states(measuring_params);
        caches.full = probe_full_geometry(model, fitting_params);
        // A window's maps are fitted on every position, so its cache must keep the cells that it has passed.
        fitting_params.swa_full = true;
        caches.window = probe_window_geometry(model, fitting_params);

        if (settings.draft_model.empty()) {
            return;
        }
        if (!settings.store.profile.empty()) {
            fail(KVSEQ_ERR_ARGUMENT, "a profile for a draft model cannot be adopted: leave out --profile");
        }
        draft_model.emplace(settings.for_draft_model().model, settings.compute);
        require_same_vocabulary(model, *draft_model);
        caches.draft_kv = probe_draft_geometry(*draft_model, n_prefix);
        const Digest draft_weights = FileDigests(settings.store.open()).of(settings.draft_model);
        draft_key = identity.profile_key(draft_weights);
    }
};

enum class DocumentUse : uint8_t { held_out, fitted };

class Calibration {
  public:
    Calibration(const Settings &settings, Progress &progress)
        : progress_(progress), loaded_(settings), facts_(loaded_.model.facts()), pool_(settings.compute.n_threads),
          adopted_(find_profile_to_adopt(settings, facts_, loaded_.caches.full, loaded_.linear_key)),
          user_text_(read_user_text(settings.calibration.texts, loaded_.model.tokenizer())),
          plan_(loaded_.model, loaded_.caches, loaded_.n_prefix, settings.calibration, adopted_ != nullptr),
          profiles_(settings.store, GgmlDevice::open(settings.compute)),
          workspace_(profiles_.folder(), job_digest(settings.compute)) {}

    Json run() {
        require_resources();
        progress_.plan(plan_.total_cost());

        progress_.begin("writing sample text", plan_.writing_cost());
        const std::vector<Tokens> texts =
            write_corpus(loaded_.model, plan_.corpus(), user_text_, workspace_, progress_);
        progress_.begin("prefilling it", plan_.prefill_cost());
        held_out_ = prefill_documents(texts, DocumentUse::held_out);
        fitted_ = prefill_documents(texts, DocumentUse::fitted);

        Json report;
        if (loaded_.draft_model) {
            report = make_draft_profile();
            forget_draft_kv();
            report["linear"] = make_linear_profile();
        } else {
            report = make_linear_profile();
        }
        workspace_.discard();
        return report;
    }

  private:
    // Returns a digest of all that the workspace's files depend on, so that only the same calibration resumes from
    // them.
    Digest job_digest(const ComputeOptions &compute) const {
        const CorpusPlan &corpus = plan_.corpus();
        return digest(join(KVSEQ_VERSION, loaded_.linear_key.hex(), digest(user_text_).hex(), " ", corpus.n_held_out,
                           " ", corpus.n_fitted, " ", loaded_.n_prefix, " ", loaded_.measuring_params.flash_attn_type,
                           " ", compute.n_gpu_layers.value_or(-1), " ", corpus.seed));
    }

    void require_resources() const {
        require_free_memory(plan_.memory_bytes());
        const uint64_t needed = plan_.disk_bytes();
        const uint64_t already_written = std::min(needed, workspace_.bytes());
        require_free_disk(needed - already_written, workspace_.folder());
    }

    // Returns those of the corpus's texts that have that use, with their states in the workspace.
    std::vector<Document> prefill_documents(const std::vector<Tokens> &texts, DocumentUse use) {
        const bool is_fitted = use == DocumentUse::fitted;
        const size_t first = is_fitted ? plan_.corpus().n_held_out : 0;
        const size_t last = is_fitted ? texts.size() : plan_.corpus().n_held_out;
        const bool keeps_every_cell = is_fitted && loaded_.caches.has_window();
        const LlamaContext context(loaded_.model, is_fitted ? loaded_.fitting_params : loaded_.measuring_params);

        std::vector<Document> documents;
        for (size_t i = first; i < last; ++i) {
            const std::string name = join(keeps_every_cell ? "cells-" : "state-", i, "-", digest(texts[i]).hex());
            if (workspace_.has(name)) {
                progress_.skip(static_cast<double>(loaded_.n_prefix));
            } else {
                prefill(context, texts[i], loaded_.n_prefix, progress_);
                const Buffer<uint8_t> state =
                    keeps_every_cell ? copy_every_cell(context.get()) : copy_state(context.get(), 0);
                workspace_.put(name, state.view());
            }

            Document &document = documents.emplace_back();
            document.tokens = texts[i];
            document.state = workspace_.open(name);
            document.kv = parse_attention_kv(document.state->view(), facts_.has_values);
            if (loaded_.draft_model) {
                add_draft_kv(document, *loaded_.draft_model, join(name, "-", loaded_.draft_key.hex()));
            }
        }
        return documents;
    }

    // Gives the document the draft model's KV for its prefix, which the workspace keeps under `name`.
    void add_draft_kv(Document &document, const LlamaModel &draft_model, const std::string &name) const {
        if (!workspace_.has(name)) {
            const state::Built computed = compute_kv(draft_model, prefix_of(document.tokens, loaded_.n_prefix));
            workspace_.put(name, computed.bytes.view());
        }
        document.draft_state = workspace_.open(name);
        const bool has_values = loaded_.caches.draft_kv.layers[0].head_v != 0;
        document.draft = {codec::SideInformation::Kind::draft,
                          parse_attention_kv(document.draft_state->view(), has_values)};
    }

    void forget_draft_kv() {
        for (Document &document : held_out_) {
            document.draft.reset();
        }
        for (Document &document : fitted_) {
            document.draft.reset();
        }
    }

    // These two install a profile, and return its report.

    Json make_draft_profile() {
        Json report = measure_and_install(fit_maps(FitKind::with_draft), loaded_.draft_key);
        report["adopted"] = false;
        return report;
    }

    Json make_linear_profile() {
        Json report = measure_and_install(adopted_ ? *adopted_ : fit_linear_maps(), loaded_.linear_key);
        report["adopted"] = adopted_ != nullptr;
        return report;
    }

    // This must be the last fit, because it leaves the documents' `kv` pointing at their windows.
    codec::Profile fit_linear_maps() {
        codec::Profile profile = fit_maps(FitKind::full);
        if (loaded_.caches.has_window()) {
            for (Document &document : fitted_) {
                document.kv = parse_window_kv(document.state->view(), facts_.has_values).value();
            }
            profile.window = std::make_shared<const codec::Profile>(fit_maps(FitKind::window));
        }
        return profile;
    }

    // Fits maps to the cache that the fitted documents' `kv` point at.
    codec::Profile fit_maps(FitKind kind) {
        const Document &sample = fitted_[0];
        codec::Geometry geometry = kind == FitKind::window ? loaded_.caches.window : loaded_.caches.full;
        codec::detect_pairing(geometry, sample.kv, sample.kv.begin, loaded_.n_prefix, pool_);
        codec::Geometry draft_geometry;
        if (kind == FitKind::with_draft) {
            draft_geometry = loaded_.caches.draft_kv;
            codec::detect_pairing(draft_geometry, sample.draft.value().kv, 0, loaded_.n_prefix, pool_);
        }

        progress_.begin("measuring sensitivity", plan_.sensitivity_cost());
        const Sensitivity sensitivity = recall_or_measure_sensitivity(kind, geometry);

        if (kind != FitKind::window) {
            // A window shares the full cache's step, so it takes the same scale.
            kl_per_value_ = expected_high_kl(sensitivity.q5_kl) / static_cast<double>(geometry.n_values());
        }

        const double token_cost = plan_.fitting_cost_per_token(kind);
        progress_.begin("fitting", token_cost * static_cast<double>(fitted_.size() * loaded_.n_prefix));
        return fit_profile(geometry, draft_geometry, plan_.dims(kind), sensitivity, kl_per_value_, fitted_, token_cost,
                           pool_, progress_);
    }

    // The full cache's sensitivity does not depend on the predictor, so its two fits share one measurement.
    Sensitivity recall_or_measure_sensitivity(FitKind kind, const codec::Geometry &geometry) {
        const LlamaModel &model = loaded_.model;
        const size_t window = kind == FitKind::window ? libllama().llama_model_n_swa(model.get()) : 0;
        FisherSampler sampler(model, loaded_.fitting_params, pool_);
        return measure_sensitivity({geometry, window, fitted_, kTailsPerDocument}, std::ref(sampler), workspace_, pool_,
                                   progress_);
    }

    // Completes a profile with steps that are chosen on the held-out documents, installs it, and returns its report.
    Json measure_and_install(codec::Profile maps, const Digest &key) {
        const auto profile = std::make_shared<codec::Profile>(std::move(maps));
        profile->key = key;
        profile->model_name = facts_.name;
        profile->automatic_bits = 0; // Adopted maps may have had them, and stay private if they were.

        progress_.begin("measuring fidelity", steps_cost(held_out_.size(), loaded_.n_prefix));
        const Json results = measure_steps(profile);

        const Path path = profiles_.install(*profile);
        return {{"results", results},
                {"measured_tokens", loaded_.n_prefix},
                {"measured_texts", held_out_.size()},
                {"profile", path.string()},
                {"profile_bytes", size_of(path)}};
    }

    // The context is freed on return, before the profile's file is built.
    Json measure_steps(const std::shared_ptr<codec::Profile> &profile) {
        const LlamaContext context(loaded_.model, loaded_.measuring_params);
        const HeldOutTrials trials(tails_in(context), facts_, held_out_, pool_, progress_);
        Json results = set_steps(profile, plan_.max_step_share(), trials);
        const codec::Fidelity &fidelity = profile->fidelity;
        for (const auto &[level, step] :
             {std::pair(Level::compact, fidelity.compact_step), std::pair(Level::high, fidelity.high_step)}) {
            if (step == 0) {
                warn("no step keeps the promise of ", name_of(level),
                     " with these settings, so it will store losslessly");
            }
        }
        return results;
    }

    Progress &progress_;
    const LoadedModels loaded_;
    const ModelFacts &facts_;
    Pool pool_;
    const ProfilePointer adopted_; // null if the maps are to be fitted
    const Tokens user_text_;
    const Plan plan_;
    const Profiles profiles_;
    const Workspace workspace_;
    std::vector<Document> held_out_;
    std::vector<Document> fitted_;
    double kl_per_value_ = 0; // as fit_profile() takes it
};

} // namespace

Json calibrate(const Settings &settings, Progress progress) {
    try {
        return Calibration(settings, progress).run();
    } catch (const Error &error) {
        if (error.status() == KVSEQ_ERR_CANCELLED) {
            fail(KVSEQ_ERR_CANCELLED, error.what(), "; the same command resumes from here");
        }
        throw;
    }
}

} // namespace kvseq::calibrate
