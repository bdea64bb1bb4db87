// Fits a profile's maps, stage by stage, on what the codec itself reconstructs of the stages before.
#pragma once

#include "calibrate/sensitivity.h"

namespace kvseq::calibrate {

struct Design {
    uint32_t n_slices = 1;
    size_t memory = 0; // values that each stage hands on besides its own

    // The ablation benchmark turns these off.
    bool across_layers = true, rotate = true, along_sequence = true;

    // The most that fits in a profile for a model of that many weights.
    static Design for_model(codec::Geometry geometry, uint64_t n_weights);
    uint64_t profile_bytes(codec::Geometry geometry) const;
};

// What fitting on a token costs beside prefilling it, for a model of that many weights.
double fitting_cost(const Design &design, const codec::Geometry &geometry, uint64_t n_weights);

// `token_cost` is fitting_cost(). The result lacks its names and its fidelity.
codec::Profile fit_profile(codec::Geometry geometry, const Design &design, const Sensitivity &sensitivity,
                           const std::vector<Document> &documents, double token_cost, Pool &pool, Progress &progress);

} // namespace kvseq::calibrate
