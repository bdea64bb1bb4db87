// How much KL divergence an error costs, for each head of each layer.
//
// attention.h gives how far an error moves the residual stream. Every later layer normalizes the stream before it
// reads it, so to a good approximation the cost is the squared move over the stream's own variance at that layer.
//
// Measuring that factor by injecting noise does worse. Noise that shows above a quantized model's own rounding is far
// outside the linear range, and misjudges the late layers several times over.
#pragma once

#include "calibrate/attention.h"
#include "calibrate/trial.h"
#include "calibrate/workspace.h"

namespace kvseq::calibrate {

// A text, and the state that prefilling its prefix gave.
struct Document {
    Tokens tokens; // the prefix, and at least kNextTokens more
    std::unique_ptr<MappedFile> state;
    state::Kv kv; // points into `state`
    // The draft model's state for the same prefix and its KV, if the profile is to predict from a draft model.
    std::unique_ptr<MappedFile> draft_state;
    std::optional<codec::SideInformation> draft;
};

struct Sensitivity {
    // The metrics are scaled so that a quantizer step of about 1 gives the `high` level.
    Metrics metrics;
    uint32_t n_sinks = 0; // leading tokens that must be kept exact

    // These convert to and from the form that a workspace keeps.
    Bytes write() const;
    static Sensitivity read(View bytes, const codec::Geometry &geometry);
};

// What measure_sensitivity() costs for each document.
constexpr double kSensitivityCost = 1400;

// Continues each document in a context with those parameters, and watches how attention reads its prefix. `n_values`
// is the number of values that a token has in all of the model's caches. Throws KVSEQ_ERR_MODEL.
Sensitivity measure_sensitivity(const LlamaModel &model, const llama_context_params &params, AttentionReader &reader,
                                size_t n_values, const std::vector<Document> &documents, Progress &progress);

// Returns the lower-triangular basis in which a metric, once it is regularized, is the identity.
Matrix regularized_whitening_basis(Matrix metric);

} // namespace kvseq::calibrate
