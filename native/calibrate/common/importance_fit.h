// Fits the regression that foresees a token's importance in one layer, which codec::lossy::ImportanceModel applies.
#pragma once

#include "calibrate/common/samples.h"

namespace kvseq::calibrate {

struct ImportanceFit {
    // The regression gives the base-2 logarithm of importance.
    std::vector<float> value_weights;
    std::vector<float> energy_weights; // for each group of values
    float intercept = 0;
    float recency_weight = 0;

    float unit_cost = 0;        // of a token whose importance is 1
    std::vector<float> of_rows; // the importance that it gives each row of the samples

    // Keeps the regression's results as they are if the variance of all values grows by that factor.
    void allow_for_growth(float growth);
    // Returns StageModel::importance for a stage whose groups are in that order.
    std::vector<float> weights_in(const std::vector<size_t> &order) const;
};

// In both functions, `costs` and `first_visible` are those of a Sensitivity.

// Returns the mean cost of the tokens that are far behind, which is positive.
float typical_cost(const Matrix &costs, size_t first_visible, const Samples &samples);

// `x` has the samples' coordinates, and `groups` lists its groups of columns by falling variance.
ImportanceFit fit_importance(const Matrix &x, const std::vector<size_t> &groups, const Matrix &costs,
                             size_t first_visible, const Samples &samples, Pool &pool);

} // namespace kvseq::calibrate
