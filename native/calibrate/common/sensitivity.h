// How much KL divergence an error in the cache costs, measured by gradients.
//
// A token's Fisher information in a layer is modelled as a number, its cost, times a matrix for each head that all
// tokens share, the head's metric. Where the codec spends its bits follows from the two.
#pragma once

#include "base/progress.h"
#include "calibrate/algebra/matrix.h"
#include "calibrate/common/trial.h"
#include "calibrate/common/workspace.h"

namespace kvseq::calibrate {

// A token that has at least this many after it in a prefix is far behind. The others draw attention for being recent.
constexpr size_t kRecentTokens = 128;

// Where the tokens that are far behind end, among positions [first, n_prefix). In a short window, the older half stands
// in for them.
inline size_t end_of_far(size_t first, size_t n_prefix) {
    return n_prefix - std::min(kRecentTokens, (n_prefix - first) / 2);
}

struct LayerSensitivity {
    // A square matrix for each K head and then each V head. K's are for keys with RoPE undone. Their determinants
    // multiply to 1.
    std::vector<Matrix> metrics;
    // By document and position: the KL for an error that has a variance of 1 in each value, under those metrics.
    Matrix costs;
};

struct Sensitivity {
    std::vector<LayerSensitivity> layers;
    // The positions before this have left a sliding window, and have no cost. It is 0 for full attention.
    uint32_t first_visible = 0;
    // About the KL that a q5_0 cache adds.
    double q5_kl = 0;

    // Returns how many leading tokens cost so much that they must be kept exact.
    uint32_t count_sinks() const;
};

// A small error e in the cache costs a KL divergence of e^T F e / 2, where F is the Fisher information of the model's
// predictions. One backward pass gives a random gradient g for which the mean of g g^T is F.

// Takes a layer, and its gradient. That has a row for each of the prefix's tokens: its K, and then its V.
using GradientSink = std::function<void(size_t layer, Matrix gradient)>;
// Evaluates `tail` after a document's prefix, and propagates sample_logit_gradient() back to each layer of its `kv`.
using GradientSampler = std::function<void(const Document &, const Tokens &tail, uint32_t seed, const GradientSink &)>;

// Returns a random gradient of the logits that samples the Fisher information of all their predictions together.
Matrix sample_logit_gradient(const std::vector<const float *> &logits, size_t n_vocabulary, uint32_t seed, Pool &pool);

// What one tail's gradient costs. A backward pass takes about as long as two forward ones.
constexpr double kGradientCost = 3 * kTailCost * kTailTokens;

// The memory that one takes, for a model whose residual stream has that many values in all its layers.
uint64_t activation_bytes(uint64_t n_stream_values);

struct SensitivityJob {
    const codec::Geometry &geometry;
    size_t window = 0; // how many tokens back the cache's layers attend, or 0 for all
    const std::vector<Document> &documents;
    size_t n_tails = 1; // for each document
};

// Measures the cache that the documents' `kv` point at. The sums so far are kept in the workspace after each tail, and
// the same job goes on from them. Throws KVSEQ_ERR_MODEL.
Sensitivity measure_sensitivity(const SensitivityJob &job, const GradientSampler &sample, const Workspace &workspace,
                                Pool &pool, Progress &progress);

} // namespace kvseq::calibrate
