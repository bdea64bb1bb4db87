// How much KL an error costs, for each head of each layer.
//
// attention.h gives how far an error moves the residual stream. What that costs is, to a good
// approximation, the squared move over the stream's own variance at that layer, since every later reader
// normalizes. Injecting noise to measure the factor does worse: noise that shows above a quantized
// model's own rounding is far outside the linear range, and misjudges late layers several times over.
#pragma once

#include "calibrate/attention.h"
#include "calibrate/trial.h"
#include "calibrate/workspace.h"

namespace kvseq::calibrate {

// A prefilled text.
struct Document {
    Tokens tokens;
    std::unique_ptr<Mapping> state;
    state::Kv kv; // points into `state`
    std::unique_ptr<Mapping> draft_state;
    std::optional<codec::SideInformation> draft;
};

struct Sensitivity {
    // Scaled so that a step of about 1 gives the `high` level.
    Metrics metrics;
    uint32_t n_sinks = 0;

    Bytes write() const;
    static Sensitivity read(View bytes, const codec::Geometry &geometry);
};

// Of one document, in units of prefilled tokens.
constexpr double kWeighingCost = 1400;

// `n_values` are a token's, in all of the model's caches.
Sensitivity measure_sensitivity(const LlamaModel &model, const llama_context_params &params, AttentionReader &reader,
                                size_t n_values, const std::vector<Document> &documents, Progress &progress);

// The basis in which a metric, with a little added to its diagonal, is the identity.
Matrix basis_of(Matrix metric);

} // namespace kvseq::calibrate
