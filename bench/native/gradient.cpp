// Checks calibration's gradients against finite differences of llama.cpp's own forward pass, and those of automatic
// calibration against them.
#include "bench.h"
#include "calibrate/automatic/transformer.h"
#include "calibrate/cache_geometries.h"
#include "calibrate/context_trial.h"
#include "calibrate/fisher.h"
#include "codec/common/values.h"
#include "model/profiles.h"

#include <cmath>
#include <random>

namespace kvseq::bench {
namespace {

constexpr size_t kGradientPrefix = 48;
constexpr size_t kGradientTail = 16;
constexpr size_t kDirections = 8;
// Each value moves by this share of itself: far above f16's rounding, and nearly within the linear range.
constexpr float kRelativeChange = 0.03F;

// A prefix, and the gradient of a random linear function of the logits that follow it.
class DifferenceCheck {
  public:
    DifferenceCheck(const LlamaModel &model, const calibrate::Workspace &workspace)
        : params_(calibrate::FisherSampler::params_for_states(model.context_params(LlamaContext::kBatch))),
          context_(model, params_), geometry_(calibrate::probe_full_geometry(model, params_)),
          has_values_(model.facts().has_values), gradients_(geometry_.layers.size()) {
        for (size_t i = 0; i < kGradientPrefix + kGradientTail; ++i) {
            document_.tokens.push_back(
                static_cast<int32_t>(checksum(std::to_string(i)) % vocabulary_size(context_.get())));
        }
        Progress silent;
        calibrate::prefill(context_, document_.tokens, kGradientPrefix, silent);
        workspace.put("state", copy_state(context_.get(), 0).view());
        document_.state = workspace.open("state");
        document_.kv = calibrate::parse_attention_kv(document_.state->view(), has_values_);

        const Tokens tail(document_.tokens.begin() + kGradientPrefix, document_.tokens.end());
        const auto keep = [&](size_t layer, calibrate::Matrix gradient) { gradients_[layer] = std::move(gradient); };
        logit_weights_ = calibrate::FisherSampler(model, params_, pool_)(document_, tail, /*seed=*/0, keep);
    }

    // Returns the root-mean-square error of the changes that the gradient predicts, relative to the measured ones.
    double relative_error() {
        double squared_errors = 0;
        double squared_changes = 0;
        for (uint32_t direction = 0; direction < kDirections; ++direction) {
            const Outcome forwards = move(direction, kRelativeChange);
            const Outcome backwards = move(direction, -kRelativeChange);
            const double change = forwards.measured - backwards.measured;
            squared_errors += std::pow(forwards.predicted - backwards.predicted - change, 2);
            squared_changes += change * change;
        }
        return std::sqrt(squared_errors / squared_changes);
    }

    // Returns how far the gradient of kvseq's own pass is from that gradient, relative to it; or null for a model that
    // the pass does not compute.
    Json own_pass_error(const Path &file, const ModelFacts &facts) {
        codec::Geometry geometry = geometry_;
        codec::detect_pairing(geometry, document_.kv, 0, kGradientPrefix, pool_);
        const Tokens tail(document_.tokens.begin() + kGradientPrefix, document_.tokens.end());
        double squared_errors = 0;
        double squared_values = 0;
        const auto compare = [&](size_t layer, const calibrate::Matrix &gradient) {
            for (size_t i = 0; i < gradient.values.size(); ++i) {
                squared_errors += std::pow(gradient.values[i] - gradients_[layer].values[i], 2);
                squared_values += std::pow(gradients_[layer].values[i], 2);
            }
        };
        try {
            calibrate::Transformer(file, facts, geometry, pool_).sample_gradient(document_.kv, tail, 0, compare);
        } catch (const Error &error) {
            if (error.status() != KVSEQ_ERR_MODEL) {
                throw;
            }
            return nullptr;
        }
        return std::sqrt(squared_errors / squared_values);
    }

  private:
    // The function's value, up to a constant.
    struct Outcome {
        double predicted = 0;
        double measured = 0;
    };

    Outcome move(uint32_t direction, float distance) {
        std::mt19937 signs(direction);
        const Bytes state = document_.state->view().copy();
        const state::Kv kv = calibrate::parse_attention_kv(state, has_values_);
        Outcome outcome;
        for (size_t layer = 0; layer < gradients_.size(); ++layer) {
            calibrate::Matrix values = gradients_[layer];
            codec::read_values(kv, geometry_.whole(layer), 0, kGradientPrefix, values.rows());
            for (size_t i = 0; i < values.values.size(); ++i) {
                const float change = values.values[i] * (signs() % 2 == 0 ? distance : -distance);
                values.values[i] += change;
                outcome.predicted += change * gradients_[layer].values[i];
            }
            codec::write_values(kv, geometry_.whole(layer), 0, kGradientPrefix, values.rows());
        }
        context_.clear();
        calibrate::restore_state(context_, state);
        context_.evaluate(document_.tokens, kGradientPrefix, document_.tokens.size(), /*logits_from=*/kGradientPrefix);
        for (size_t token = 0; token < kGradientTail; ++token) {
            const float *logits = libllama().llama_get_logits_ith(context_.get(), static_cast<int32_t>(token));
            outcome.measured += calibrate::dot(logits, logit_weights_[token], logit_weights_.n_columns);
        }
        return outcome;
    }

    const llama_context_params params_;
    const LlamaContext context_;
    const codec::Geometry geometry_;
    const bool has_values_;
    Pool pool_{0};
    calibrate::Document document_;
    std::vector<calibrate::Matrix> gradients_; // by layer
    calibrate::Matrix logit_weights_;
};

} // namespace

Json gradient(const Settings &settings) {
    capture_llama_log();
    const LlamaModel model(settings.model, settings.compute);
    const calibrate::Workspace workspace(Profiles(settings.store).folder(), digest(std::string("gradient")));
    DifferenceCheck check(model, workspace);
    const Json row{{"relative error", check.relative_error()},
                   {"error of the own pass", check.own_pass_error(settings.model.path, model.facts())}};
    workspace.discard();
    return Json::array({row});
}

} // namespace kvseq::bench
