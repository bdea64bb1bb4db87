// How much KL divergence an error in the cache costs, measured by gradients.
//
// A token's Fisher information in a layer is modelled as a number, its cost, times a matrix for each head that all
// tokens share, the head's metric. Where the codec spends its bits follows from the two.
#pragma once

#include "calibrate/fisher.h"
#include "calibrate/progress.h"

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

    // These convert to and from the form that a workspace keeps.
    Bytes write() const;
    static Sensitivity read(View bytes, const codec::Geometry &geometry);
};

// What measure_sensitivity() costs for each document.
double sensitivity_cost();

// Measures the cache that the documents' `kv` point at. `window` is how many tokens back its layers attend, or 0 for
// all. Throws KVSEQ_ERR_MODEL.
Sensitivity measure_sensitivity(FisherSampler &sampler, const codec::Geometry &geometry, size_t window,
                                const std::vector<Document> &documents, Pool &pool, Progress &progress);

} // namespace kvseq::calibrate
