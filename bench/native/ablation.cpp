#include "base/text.h"
#include "bench.h"
#include "calibrate/fit.h"
#include "llama/device.h"
#include "model/geometry.h"
#include "model/identity.h"
#include "model/profiles.h"

namespace kvseq::bench {
namespace {

using namespace calibrate;

constexpr size_t kAblatedPrefix = 2048, kLength = kAblatedPrefix + kNextTokens;

std::vector<Document> prefill_text(const LlamaModel &model, const LlamaContext &runner, const Workspace &workspace,
                                   const Path &path, size_t count) {
    const Tokens tokens = model.tokenizer().tokenize(read_text(path));
    if (tokens.size() < count * kLength) {
        fail(KVSEQ_ERR_ARGUMENT, path.string(), " has fewer than ", count * kLength, " tokens");
    }
    Progress silent;
    std::vector<Document> documents;
    for (size_t i = 0; i < count; ++i) {
        const Tokens text(&tokens[i * kLength], &tokens[i * kLength] + kLength);
        prefill(runner, text, kAblatedPrefix, silent);
        workspace.put(digest(text).hex(), copy_state(runner.get(), 0).view());
        Document &document = documents.emplace_back(Document{text, workspace.open(digest(text).hex())});
        document.kv = kv_of(document.state->view(), model.facts().has_values);
    }
    return documents;
}

// The metrics that a profile's bases stand for.
Sensitivity sensitivity_of(const codec::Profile &profile) {
    const codec::Geometry &geometry = profile.geometry;
    Sensitivity result{{}, profile.n_sinks};
    for (const codec::Heads &layer : geometry.layers) {
        result.metrics.emplace_back(layer.n_parts());
    }
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        const codec::Slice slice = geometry.slice(stage);
        for (size_t part = 0; part < slice.n_parts(); ++part) {
            const kernels::WeightsI8 stored = profile.stages[stage].basis_weights(slice, part);
            const float *scales =
                profile.stages[stage].floats(codec::StageModel::basis_scale) + slice.part_offset(part);
            Matrix basis(stored.outputs, stored.inputs), identity = basis;
            for (size_t i = 0; i < basis.values.size(); ++i) {
                basis.values[i] =
                    scales[i / stored.inputs] * static_cast<float>(stored.at(i / stored.inputs, i % stored.inputs));
            }
            identity.add_to_diagonal(1);
            result.metrics[slice.layer][slice.head_of(part, geometry.layers[slice.layer].n_heads)] =
                solve(product(basis, basis.transposed()), identity);
        }
    }
    return result;
}

} // namespace

Json ablation(const Settings &settings, const Path &fit_text, const Path &test_text) {
    capture_llama_log();
    const LlamaModel model(settings.model, settings.compute);
    const ModelFacts facts = ModelFacts::read(settings.model);
    Profiles profiles(settings.store, GgmlDevice::open(settings.compute));
    const ProfilePointer installed = profiles.current(Identity::of(settings, facts).profile_keys());
    if (!installed) {
        fail(KVSEQ_ERR_PROFILE, "calibrate the model first");
    }
    const Workspace workspace(profiles.folder(), digest(std::string("ablation")));
    const LlamaContext runner(model, model.context_params(kLength + kQuoteTokens));
    const std::vector<Document> fit = prefill_text(model, runner, workspace, fit_text, 4);
    const std::vector<Document> test = prefill_text(model, runner, workspace, test_text, 2);
    Pool pool(0);
    std::vector<Trial> trials;
    trials.reserve(test.size());
    for (const Document &document : test) {
        trials.emplace_back(runner, document.state->view(), facts, document.tokens, pool);
    }

    Json rows = Json::array();
    const auto report = [&](const char *name, const codec::EncodeParams &encode_params, double profile_bytes) {
        Score score;
        for (const Trial &trial : trials) {
            score.add(trial.score_coded(encode_params), 1 / static_cast<double>(trials.size()));
        }
        rows.push_back({{"codec", name},
                        {"bits per value", score.bits},
                        {"KL", score.kl},
                        {"restore s", score.restore_seconds},
                        {"maps MB", profile_bytes / 1e6}});
    };
    const auto refit = [&](const char *name, const ProfileDims &dims) {
        Progress silent;
        const auto profile = std::make_shared<const codec::Profile>(
            fit_profile(installed->geometry, {}, dims, sensitivity_of(*installed), fit, 0, pool, silent));
        double bytes = 0;
        for (const codec::StageModel &stage : profile->stages) {
            for (const View &part : stage.parts) {
                bytes += static_cast<double>(part.size);
            }
        }
        report(name, {Level::high, profile, installed->fidelity.high_step, {}}, bytes);
    };
    report("no profile", {Level::high, nullptr, 0, geometry_of(facts, test[0].kv.shape)}, 0);
    const ProfileDims full = ProfileDims::for_model(installed->geometry, libllama().llama_model_n_params(model.get()));
    ProfileDims dims = full;
    dims.memory = 0;
    dims.across_layers = dims.rotate = dims.along_sequence = false;
    refit("heads weighed", dims);
    dims.rotate = true;
    refit("+ principal axes", dims);
    dims.along_sequence = true;
    refit("+ prediction along the sequence", dims);
    dims.across_layers = true;
    refit("+ from the layer before", dims);
    refit("+ from the memory of earlier layers", full);
    workspace.discard();
    return rows;
}

} // namespace kvseq::bench
