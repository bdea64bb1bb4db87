// What each of the codec's transforms and predictors buys. They are turned on one by one, and the profile is refitted
// each time, with the installed profile's sensitivities and step.
#include "bench.h"
#include "calibrate/fit.h"
#include "calibrate/trial.h"
#include "inputs.h"
#include "model/geometry.h"

namespace kvseq::bench {
namespace {

using calibrate::Document;
using calibrate::Matrix;
using codec::ProfileDims;

constexpr size_t kDocumentPrefix = 2048;
constexpr size_t kDocumentLength = kDocumentPrefix + calibrate::kNextTokens;
constexpr size_t kFitDocuments = 4;
constexpr size_t kTestDocuments = 2;

// Cuts the start of a text into documents, and keeps their states in the workspace.
std::vector<Document> prefill_documents(const LlamaModel &model, const LlamaContext &context,
                                        const calibrate::Workspace &workspace, const Path &path, size_t count) {
    const Tokens text = tokenize_file(model, path, count * kDocumentLength);
    calibrate::Progress silent;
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

// The metric under which a head's stored basis B is orthonormal, which is the inverse of B * transpose(B).
Matrix metric_of(const codec::StageModel &model, const codec::Slice &slice, size_t part) {
    const kernels::WeightsI8 stored = model.basis_weights(slice, part);
    const float *scales = model.floats(codec::StageModel::basis_scale) + slice.part_offset(part);
    Matrix basis(stored.outputs, stored.inputs);
    for (size_t output = 0; output < stored.outputs; ++output) {
        for (size_t input = 0; input < stored.inputs; ++input) {
            basis[output][input] = scales[output] * static_cast<float>(stored.at(output, input));
        }
    }
    Matrix identity(stored.outputs, stored.outputs);
    identity.add_to_diagonal(1);
    return solve(product(basis, basis.transposed()), identity);
}

// Recovers what calibration measured from the profile that it made, which saves measuring it again.
calibrate::Sensitivity sensitivity_of(const codec::Profile &profile) {
    const codec::Geometry &geometry = profile.geometry;
    calibrate::Sensitivity sensitivity;
    sensitivity.n_sinks = profile.n_sinks;
    for (const codec::Heads &layer : geometry.layers) {
        sensitivity.metrics.emplace_back(layer.n_parts());
    }
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        const codec::Slice slice = geometry.slice(stage);
        for (size_t part = 0; part < slice.n_parts(); ++part) {
            const size_t head = slice.part_in_layer(part, geometry.layers[slice.layer].n_heads);
            sensitivity.metrics[slice.layer][head] = metric_of(profile.stages[stage], slice, part);
        }
    }
    return sensitivity;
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
};

// Each variant has all that the one before it has, and the last is the whole codec.
std::vector<Variant> variants_up_to(const ProfileDims &full) {
    ProfileDims dims = full;
    dims.rotate = false;
    dims.along_sequence = false;
    dims.across_layers = false;
    dims.memory = 0;

    std::vector<Variant> variants;
    variants.push_back({"heads weighed", dims});
    dims.rotate = true;
    variants.push_back({"+ principal axes", dims});
    dims.along_sequence = true;
    variants.push_back({"+ prediction along the sequence", dims});
    dims.across_layers = true;
    variants.push_back({"+ from the layer before", dims});
    variants.push_back({"+ from the memory of earlier layers", full});
    return variants;
}

Json ablation_row(const char *name, const std::vector<calibrate::Trial> &trials, const codec::EncodeParams &params) {
    calibrate::Score mean;
    for (const calibrate::Trial &trial : trials) {
        mean.add(trial.score_coded(params), 1 / static_cast<double>(trials.size()));
    }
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
    const calibrate::Workspace workspace(Profiles(settings.store).folder(), digest(std::string("ablation")));
    const LlamaContext context(model, model.context_params(kDocumentLength + calibrate::kQuoteTokens));
    const std::vector<Document> fitted = prefill_documents(model, context, workspace, fit_text, kFitDocuments);
    const std::vector<Document> tested = prefill_documents(model, context, workspace, test_text, kTestDocuments);

    Pool pool(0);
    std::vector<calibrate::Trial> trials;
    trials.reserve(tested.size());
    for (const Document &document : tested) {
        trials.emplace_back(context, document.state->view(), facts, document.tokens, pool);
    }

    Json rows = Json::array();
    const codec::Geometry geometry = geometry_of(facts, tested[0].kv.shape);
    rows.push_back(ablation_row("no profile", trials, uncalibrated_params(geometry, Level::high)));

    const calibrate::Sensitivity sensitivity = sensitivity_of(*installed);
    const codec::Geometry no_draft_geometry;
    const uint64_t n_weights = libllama().llama_model_n_params(model.get());
    for (const Variant &variant : variants_up_to(ProfileDims::for_model(installed->geometry, n_weights))) {
        calibrate::Progress silent;
        codec::EncodeParams params = calibrated_params(installed, Level::high);
        params.profile = std::make_shared<const codec::Profile>(calibrate::fit_profile(
            installed->geometry, no_draft_geometry, variant.dims, sensitivity, fitted, 0, pool, silent));
        rows.push_back(ablation_row(variant.name, trials, params));
    }
    workspace.discard();
    return rows;
}

} // namespace kvseq::bench
