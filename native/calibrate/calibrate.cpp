#include "calibrate/calibrate.h"

#include "base/log.h"
#include "base/text.h"
#include "calibrate/corpus.h"
#include "calibrate/fit.h"
#include "calibrate/resources.h"
#include "calibrate/steps.h"
#include "llama/device.h"
#include "llama/forward.h"
#include "llama/probe.h"
#include "model/geometry.h"
#include "model/identity.h"
#include "model/model_files.h"
#include "model/profile_file.h"
#include "model/profiles.h"

namespace kvseq::calibrate {
namespace {

constexpr size_t kDefaultTokens = 16384, kLongestPrefix = 2048, kShortestPrefix = 256;
constexpr size_t kMostHeld = 5, kHeldToAdopt = 3;
constexpr size_t kMostStreams = 32;
constexpr size_t kWidestDraft = 512;
constexpr uint64_t kSamplingBytes = 1'600'000'000;

// The profile to adopt: the one named or, for a first calibration with nothing to fit on, one of the same model.
ProfilePointer find_relative(const Settings &settings, const ModelFacts &facts, const codec::Geometry &geometry,
                             const Digest &key) {
    if (!settings.store.profile.empty()) {
        ProfilePointer named = read_profile(settings.store.profile);
        if (!named->geometry.resembles(geometry) || !named->draft.layers.empty()) {
            fail(KVSEQ_ERR_PROFILE, "profile ", settings.store.profile.string(), " is for ", named->model_name,
                 ", which has another shape or RoPE");
        }
        return named;
    }
    Profiles profiles(settings.store, GgmlDevice::open(settings.compute));
    if (!settings.calibration.texts.empty() || settings.calibration.n_tokens || !settings.draft_model.empty() ||
        profiles.current({key})) {
        return nullptr;
    }
    for (const Path &path : profiles.files()) {
        try {
            ProfilePointer other = read_profile(path);
            if (other->model_name == facts.name && other->geometry.resembles(geometry) && other->draft.layers.empty()) {
                note("adopting ", path.filename().string(),
                     ", made for another form of this model; calibrate again for a fit of its own");
                return other;
            }
        } catch (const Error &error) {
            warn(error.what());
        }
    }
    return nullptr;
}

Tokens read_own_text(const Settings &settings, const LlamaModel &model) {
    Tokens all;
    for (const Path &path : settings.calibration.texts) {
        const Tokens tokens = model.tokenizer().tokenize_part(read_text(path));
        if (tokens.empty()) {
            fail(KVSEQ_ERR_FORMAT, path.string(), " is empty");
        }
        all.insert(all.end(), tokens.begin(), tokens.end());
    }
    return all;
}

codec::Geometry probe_geometry(const LlamaModel &model, const llama_context_params &params) {
    const ModelFacts facts = model.facts();
    const auto layout = probe_context(LlamaContext(model, params).get(), facts).format.attention;
    codec::Geometry geometry = layout ? geometry_of(facts, layout->shape) : codec::Geometry();
    if (!layout || !geometry.fits({layout->shape, 0, {}, layout->v_element, {}})) {
        fail(KVSEQ_ERR_MODEL, "cannot calibrate ", facts.name,
             ": its state has no attention cache that the codec can read, so kvseq keeps it losslessly");
    }
    return geometry;
}

// No layers, unless the model has a sliding window that the codec can read, and no other state beside it.
codec::Geometry probe_window(const LlamaModel &model, const llama_context_params &params) {
    const ModelFacts facts = model.facts();
    const auto layout = probe_context(LlamaContext(model, params).get(), facts).format.window;
    const codec::Geometry geometry = layout ? window_geometry_of(facts)(layout->shape) : codec::Geometry();
    const bool is_plain = layout && !libllama().llama_model_is_hybrid(model.get()) &&
                          geometry.fits({layout->shape, 0, {}, layout->v_element, {}});
    return is_plain ? geometry : codec::Geometry();
}

class Calibration {
  public:
    Calibration(const Settings &settings, Progress &progress)
        : settings_(settings), progress_(progress), model_(settings.model, settings.compute),
          facts_(ModelFacts::read(settings.model)), pool_(settings.compute.n_threads) {
        const size_t tail = kTailTokens,
                     context = settings.model.context.n_ctx ? settings.model.context.n_ctx : model_.trained_context();
        if (context < kShortestPrefix + tail) {
            fail(KVSEQ_ERR_ARGUMENT, "calibrating needs a context of at least ", kShortestPrefix + tail,
                 " tokens, not ", context);
        }
        n_prefix_ = std::min(kLongestPrefix, context - tail);
        checking_ = fitting_ = model_.params_for_identity(n_prefix_ + tail);
        fitting_.type_k = fitting_.type_v = GGML_TYPE_F16; // so that the queries are not rotated
        const Identity identity = Identity::of(settings, facts_);
        key_ = identity.profile_key();
        geometry_ = probe_geometry(model_, fitting_);
        fitting_.swa_full = true;
        window_ = libllama().llama_model_n_swa(model_.get()) ? probe_window(model_, fitting_) : window_;
        token_bytes_ = 2 * (geometry_.n_values() + window_.n_values());
        if (!settings.draft_model.empty()) {
            if (!settings.store.profile.empty()) {
                fail(KVSEQ_ERR_ARGUMENT, "a profile for a draft model cannot be adopted: leave out --profile");
            }
            require_same_vocabulary(model_, draft_.emplace(settings.for_draft_model().model, settings.compute));
            draft_geometry_ = probe_geometry(*draft_, draft_->context_params(n_prefix_));
            while (draft_geometry_.widest() > kWidestDraft &&
                   draft_geometry_.n_slices < draft_geometry_.layers[0].n_heads) {
                ++draft_geometry_.n_slices;
            }
            draft_key_ = identity.profile_key(FileDigests(settings.store.open()).of(settings.draft_model));
        }
    }

    Json run() {
        const ProfilePointer relative = find_relative(settings_, facts_, geometry_, key_);
        const Tokens own = read_own_text(settings_, model_);
        const CorpusPlan plan = plan_corpus(relative != nullptr);

        Profiles profiles(settings_.store, GgmlDevice::open(settings_.compute));
        const std::string job =
            join(KVSEQ_VERSION, key_.hex(), digest(own).hex(), " ", plan.n_held, " ", plan.n_fit, " ", n_prefix_, " ",
                 checking_.flash_attn_type, " ", settings_.compute.n_gpu_layers.value_or(-1));
        const Workspace workspace(profiles.folder(), digest(job));
        const uint64_t disk = (plan.n_documents() * n_prefix_ * token_bytes_ + 2 * profile_bytes()) * (draft_ ? 2 : 1);
        require_free(memory_needed(plan), disk - std::min(disk, workspace.bytes()), workspace.folder());

        const double writing = kSamplingCost * static_cast<double>(plan.n_documents() * plan.n_tokens);
        const auto reading = static_cast<double>(plan.n_documents() * n_prefix_);
        double fitting = fit_cost(geometry_, {}, plan) + fit_cost(window_, {}, plan);
        double checking = steps_cost(plan.n_held, n_prefix_);
        if (draft_) {
            fitting += fit_cost(geometry_, draft_geometry_, plan);
            checking *= 2;
        }
        progress_.plan(writing + reading + fitting + checking);

        progress_.begin("writing sample text", writing);
        const std::vector<Tokens> texts = write_corpus(model_, plan, own, workspace, progress_);
        progress_.begin("reading it", reading);
        std::vector<Document> held = prefill_all(texts, 0, plan.n_held, false, workspace);
        std::vector<Document> fit = prefill_all(texts, plan.n_held, texts.size(), true, workspace);
        const double thoroughness = relative ? 1 : static_cast<double>(plan.n_fit * n_prefix_) / kDefaultTokens;

        Json drafted;
        if (draft_) {
            codec::detect_pairing(draft_geometry_, fit[0].draft->kv, 0, n_prefix_, pool_);
            drafted = install(fit_maps(geometry_, draft_geometry_, 0, fit, workspace), draft_key_, thoroughness, held);
            for (std::vector<Document> *documents : {&held, &fit}) {
                for (Document &document : *documents) {
                    document.draft.reset();
                }
            }
        }
        Json report = install(relative ? *relative : fit_linear(fit, workspace), key_, thoroughness, held);
        report["adopted"] = relative != nullptr;
        workspace.discard();
        if (draft_) {
            drafted["adopted"] = false;
            drafted["linear"] = report;
            return drafted;
        }
        return report;
    }

  private:
    CorpusPlan plan_corpus(bool adopting) const {
        CorpusPlan plan;
        plan.n_tokens = n_prefix_ + kNextTokens;
        const size_t asked =
            count_of(settings_.calibration.n_tokens ? settings_.calibration.n_tokens : kDefaultTokens, n_prefix_);
        plan.n_fit = adopting ? 0 : asked;
        plan.n_held = std::min(count_of(3 * asked, 5), adopting ? kHeldToAdopt : kMostHeld);
        plan.n_streams = std::clamp<uint64_t>(kSamplingBytes / (token_bytes_ * round_up(plan.n_tokens / 4 + 2, 256)), 1,
                                              kMostStreams);
        return plan;
    }

    // In these three, `draft` has no layers for the linear predictor.
    ProfileDims design_for(const codec::Geometry &cache, const codec::Geometry &draft = {}) const {
        const double share = 2 * static_cast<double>(cache.n_values()) / static_cast<double>(token_bytes_);
        return ProfileDims::for_model(cache, libllama().llama_model_n_params(model_.get()), draft.widest(),
                                      draft.layers.empty() ? share : 1);
    }

    double token_cost(const codec::Geometry &cache, const codec::Geometry &draft) const {
        return fitting_cost(design_for(cache, draft), cache, libllama().llama_model_n_params(model_.get()));
    }

    double fit_cost(const codec::Geometry &cache, const codec::Geometry &draft, const CorpusPlan &plan) const {
        if (cache.layers.empty()) {
            return 0;
        }
        return (kWeighingCost + token_cost(cache, draft) * static_cast<double>(n_prefix_)) *
               static_cast<double>(plan.n_fit);
    }

    uint64_t profile_bytes() const {
        return design_for(geometry_).profile_bytes(geometry_) + design_for(window_).profile_bytes(window_);
    }

    // Beyond the model: the largest of the phases.
    uint64_t memory_needed(const CorpusPlan &plan) const {
        const ProfileDims dims = design_for(geometry_);
        const uint64_t state = n_prefix_ * token_bytes_,
                       vocabulary = libllama().llama_vocab_n_tokens(model_.vocabulary());
        const uint64_t logits = sizeof(float) * vocabulary * kTailTokens;
        const uint64_t sampling = plan.n_streams * token_bytes_ * round_up(plan.n_tokens / 4 + 2, 256);
        const uint64_t summary = geometry_.widest() / dims.n_slices + dims.memory;
        const uint64_t fitting = plan.n_fit * n_prefix_ * summary * sizeof(float) * 16;
        return std::max({sampling, fitting, 4 * state + (plan.n_held + 2) * logits}) + profile_bytes();
    }

    std::vector<Document> prefill_all(const std::vector<Tokens> &texts, size_t first, size_t last, bool to_fit,
                                      const Workspace &workspace) {
        const LlamaContext runner(model_, to_fit ? fitting_ : checking_);
        const bool every_cell = to_fit && !window_.layers.empty();
        std::vector<Document> documents;
        for (size_t i = first; i < last; ++i) {
            const std::string name = join(every_cell ? "cells-" : "state-", i, "-", digest(texts[i]).hex());
            if (workspace.has(name)) {
                progress_.skip(static_cast<double>(n_prefix_));
            } else {
                prefill(runner, texts[i], n_prefix_, progress_);
                workspace.put(name, (every_cell ? copy_every_cell(runner.get()) : copy_state(runner.get(), 0)).view());
            }
            Document &document = documents.emplace_back(Document{texts[i], workspace.open(name)});
            document.kv = kv_of(document.state->view(), facts_.has_values);
            if (draft_) {
                const std::string drafted = name + "-" + draft_key_.hex();
                if (!workspace.has(drafted)) {
                    workspace.put(drafted, compute_kv(*draft_, first_of(texts[i], n_prefix_)).bytes.view());
                }
                document.draft_state = workspace.open(drafted);
                document.draft = {codec::SideInformation::Kind::draft,
                                  kv_of(document.draft_state->view(), draft_geometry_.layers[0].head_v != 0)};
            }
        }
        return documents;
    }

    // `window` is as AttentionReader takes it.
    codec::Profile fit_maps(codec::Geometry geometry, const codec::Geometry &draft, size_t window,
                            const std::vector<Document> &documents, const Workspace &workspace) {
        progress_.begin("weighing heads", kWeighingCost * static_cast<double>(documents.size()));
        codec::detect_pairing(geometry, documents[0].kv, documents[0].kv.begin, n_prefix_, pool_);
        const Bytes weighed = workspace.get(window ? "window-sensitivity" : "sensitivity", [&] {
            AttentionReader reader(settings_.model.path, geometry, window, pool_);
            return measure_sensitivity(model_, fitting_, reader, token_bytes_ / 2, documents, progress_).write();
        });
        const double cost = token_cost(geometry, draft);
        progress_.begin("fitting", cost * static_cast<double>(documents.size() * n_prefix_));
        return fit_profile(geometry, draft, design_for(geometry, draft), Sensitivity::read(weighed, geometry),
                           documents, cost, pool_, progress_);
    }

    // It leaves the documents pointing at their windows, if there are any.
    codec::Profile fit_linear(std::vector<Document> &documents, const Workspace &workspace) {
        codec::Profile profile = fit_maps(geometry_, {}, 0, documents, workspace);
        if (!window_.layers.empty()) {
            for (Document &document : documents) {
                document.kv = window_of(document.state->view(), facts_.has_values).value();
            }
            profile.window = std::make_shared<const codec::Profile>(
                fit_maps(window_, {}, libllama().llama_model_n_swa(model_.get()), documents, workspace));
        }
        return profile;
    }

    // Sets the steps on the `held` documents, and reports them.
    Json install(codec::Profile maps, const Digest &key, double thoroughness, const std::vector<Document> &held) {
        const auto profile = std::make_shared<codec::Profile>(std::move(maps));
        profile->key = key;
        profile->model_name = facts_.name;
        progress_.begin("measuring fidelity", steps_cost(held.size(), n_prefix_));
        const Json results =
            set_steps(profile, thoroughness, LlamaContext(model_, checking_), facts_, held, pool_, progress_);
        const Path path = Profiles(settings_.store, GgmlDevice::open(settings_.compute)).install(*profile);
        return {{"results", results},
                {"measured_tokens", n_prefix_},
                {"measured_texts", held.size()},
                {"profile", path.string()},
                {"profile_bytes", size_of(path)}};
    }

    const Settings &settings_;
    Progress &progress_;
    const LlamaModel model_;
    const ModelFacts facts_;
    std::optional<LlamaModel> draft_;
    codec::Geometry geometry_, draft_geometry_, window_;
    Pool pool_;
    size_t n_prefix_ = 0;
    uint64_t token_bytes_ = 0;
    llama_context_params checking_{}, fitting_{};
    Digest key_, draft_key_; // of the profile for the linear predictor, and of the one for the draft predictor
};

} // namespace

Json calibrate(const Settings &settings, Progress progress) {
    try {
        return Calibration(settings, progress).run();
    } catch (const Error &error) {
        fail(error.status(), error.what(),
             error.status() == KVSEQ_ERR_CANCELLED ? "; the same command resumes from here" : "");
    }
}

} // namespace kvseq::calibrate
