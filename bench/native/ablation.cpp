// What each of the codec's transforms and predictors buys. They are turned on one by one, and the profile is refitted
// each time, with the installed profile's step.
#include "bench.h"
#include "calibrate/common/fit.h"
#include "calibrate/common/held_out.h"
#include "calibrate/common/steps.h"
#include "calibrate/common/weights.h"
#include "calibrate/context_trial.h"
#include "calibrate/fisher.h"
#include "calibrate/plan.h"
#include "estimates.h"
#include "inputs.h"
#include "model/geometry.h"
#include "state/state.h"

namespace kvseq::bench {
namespace {

using calibrate::Document;
using codec::ProfileDims;

constexpr size_t kDocumentPrefix = 2048;
constexpr size_t kDocumentLength = kDocumentPrefix + calibrate::kNextTokens;
constexpr size_t kFitDocuments = 4;
constexpr size_t kTestDocuments = 2;

// Cuts the start of a text into documents, and keeps their states in the workspace.
std::vector<Document> prefill_documents(const LlamaModel &model, const LlamaContext &context,
                                        const calibrate::Workspace &workspace, const Path &path, size_t count) {
    const Tokens text = tokenize_file(model, path, count * kDocumentLength);
    Progress silent;
    std::vector<Document> documents(count);
    for (size_t i = 0; i < count; ++i) {
        Document &document = documents[i];
        const int32_t *first = &text[i * kDocumentLength];
        document.tokens.assign(first, first + kDocumentLength);
        calibrate::prefill(context, document.tokens, kDocumentPrefix, silent);

        const std::string name = digest(document.tokens).hex();
        workspace.put(name, copy_state(context.get(), 0).view());
        document.state = workspace.open(name);
        document.kv = calibrate::parse_attention_kv(document.state->view(), model.facts().has_values);
    }
    return documents;
}

// Gives the documents their tokens' embeddings in the place of a draft model's KV, as one layer, whose geometry this
// returns.
codec::Geometry add_embeddings(const LlamaModel &model, const calibrate::Workspace &workspace,
                               std::vector<Document> &documents, Pool &pool) {
    constexpr uint32_t kHeadSize = 16;
    const auto width = static_cast<uint32_t>(libllama().llama_model_n_embd(model.get()));
    const codec::Geometry geometry{{{width / (2 * kHeadSize), kHeadSize, kHeadSize}}};
    state::Layout layout = state::parse(documents[0].state->view()).layout;
    layout.shape.tensors.assign(2, {state::kTypeF16, /*row_bytes=*/width});

    const calibrate::ModelWeights weights(model.options().path);
    calibrate::Matrix one(1, 1);
    one.add_to_diagonal(1);
    for (Document &document : documents) {
        const state::Built built = state::build(layout);
        for (size_t position = 0; position < kDocumentPrefix; ++position) {
            calibrate::Matrix embedding = weights.multiply(one, "token_embd.weight", document.tokens[position], pool);
            codec::write_values(built.kv, geometry.whole(0), position, /*count=*/1, embedding.rows());
        }
        const std::string name = "embeddings-" + digest(document.tokens).hex();
        workspace.put(name, built.bytes.view());
        document.draft_state = workspace.open(name);
        document.draft = {codec::SideInformation::Kind::draft,
                          calibrate::parse_attention_kv(document.draft_state->view(), /*has_values=*/true)};
    }
    return geometry;
}

double map_bytes(const codec::Profile &profile) {
    double bytes = 0;
    for (const codec::StageModel &stage : profile.stages) {
        for (const View &part : stage.parts) {
            bytes += static_cast<double>(part.size);
        }
    }
    return bytes;
}

struct Variant {
    const char *name;
    ProfileDims dims;
    bool has_token_steps = true;
};

// Each variant has all that the one before it has. The last is the whole codec.
std::vector<Variant> variants_up_to(const ProfileDims &full) {
    ProfileDims dims = full;
    dims.rotate = false;
    dims.along_sequence = false;
    dims.across_layers = false;
    dims.memory = 0;

    std::vector<Variant> variants;
    variants.push_back({"heads weighed", dims, /*has_token_steps=*/false});
    variants.push_back({"+ a step for each token", dims});
    dims.rotate = true;
    variants.push_back({"+ principal axes across heads", dims});
    dims.along_sequence = true;
    variants.push_back({"+ prediction along the sequence", dims});
    dims.across_layers = true;
    variants.push_back({"+ from the layer before", dims});
    variants.push_back({"+ from the memory of earlier layers", full});
    return variants;
}

Json ablation_row(const char *name, const calibrate::HeldOutTrials &trials, const codec::EncodeParams &params) {
    const calibrate::Score mean = trials.score_coded(params);
    return {{"codec", name},
            {"bits per value", mean.bits},
            {"KL", mean.kl},
            {"restore s", mean.restore_seconds},
            {"maps MB", params.profile ? map_bytes(*params.profile) / 1e6 : 0.0}};
}

} // namespace

Json ablation(const Settings &settings, const Path &fit_text, const Path &test_text) {
    capture_llama_log();
    const LlamaModel model(settings.model, settings.compute);
    const ModelFacts &facts = model.facts();
    const std::shared_ptr<const codec::Profile> installed = installed_profile(settings, model);
    const calibrate::Workspace workspace(Profiles(settings.store).folder(), random_digest());
    const llama_context_params context_params =
        calibrate::FisherSampler::params_for_states(model.context_params(kDocumentPrefix + calibrate::kTailTokens));
    const LlamaContext context(model, context_params);
    std::vector<Document> fitted = prefill_documents(model, context, workspace, fit_text, kFitDocuments);
    std::vector<Document> tested = prefill_documents(model, context, workspace, test_text, kTestDocuments);

    Pool pool(0);
    Progress silent;
    const calibrate::HeldOutTrials trials(calibrate::tails_in(context), facts, tested, pool, silent);

    Json rows = Json::array();
    const codec::Geometry geometry = geometry_of(facts, tested[0].kv.shape);
    rows.push_back(ablation_row("no profile", trials, uncalibrated_params(geometry, Level::high)));

    calibrate::FisherSampler sampler(model, context_params, pool);
    const calibrate::Sensitivity sensitivity =
        calibrate::measure_sensitivity({installed->geometry, /*window=*/0, fitted, calibrate::kTailsPerDocument},
                                       std::ref(sampler), workspace, pool, silent);
    const double kl_per_value =
        calibrate::expected_high_kl(sensitivity.q5_kl) / static_cast<double>(geometry.n_values());
    const auto fit = [&](const ProfileDims &dims, const codec::Geometry &draft_geometry = {}) {
        codec::EncodeParams params = calibrated_params(installed, Level::high);
        params.profile = std::make_shared<const codec::Profile>(calibrate::fit_profile(
            installed->geometry, draft_geometry, dims, sensitivity, kl_per_value, fitted, 0, pool, silent));
        return params;
    };

    const ProfileDims full = ProfileDims::for_model(geometry, libllama().llama_model_n_params(model.get()));
    codec::EncodeParams params;
    for (const Variant &variant : variants_up_to(full)) {
        params = fit(variant.dims);
        params.rate_rules.token_steps = variant.has_token_steps;
        rows.push_back(ablation_row(variant.name, trials, params));
    }

    const double bits = rows.back()["bits per value"];
    const Savings savings = estimate_savings(params, fitted, tested, pool);
    rows.push_back({{"codec", "not used: learned entropy contexts"}, {"bits per value", bits - savings.by_contexts}});
    rows.push_back({{"codec", "not used: a nonlinear predictor"}, {"bits per value", bits - savings.by_network}});

    ProfileDims all_joint = full;
    all_joint.joint = geometry.max_stage_width();
    rows.push_back(ablation_row("not used: every value joint", trials, fit(all_joint)));

    add_embeddings(model, workspace, tested, pool);
    const codec::Geometry embeddings = add_embeddings(model, workspace, fitted, pool);
    rows.push_back(ablation_row("not used: the token's embedding", trials, fit(full, embeddings)));
    workspace.discard();
    return rows;
}

} // namespace kvseq::bench
