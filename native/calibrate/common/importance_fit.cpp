#include "calibrate/common/importance_fit.h"

#include "calibrate/common/sensitivity.h"
#include "codec/lossy/encoder/importance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvseq::calibrate {
namespace {

using codec::kOrderGroup;

// The regression reads at most this many values, those that vary most, besides the energy of every group.
constexpr size_t kMaxRegressedValues = 640;
// The ridge on each standardized feature, as a share of the rows. There is one more row's worth for each feature.
constexpr float kImportanceRidge = 0.03F;
// The regression gives the mean of a logarithm, and steps should follow the mean itself. The tokens that cost least on
// the whole are also the least sure to, so the prediction is drawn towards the mean by this factor.
constexpr float kShrinkage = 0.7F;
// Costs below this share of the mean are all the same to the codec.
constexpr float kMinRelativeCost = 1e-4F;
// A layer that looks only at recent tokens is coded as if the last cost no more than this many that are far behind.
constexpr float kMaxRecencyWeight = 2000;

// The rows of tokens that are far behind.
std::vector<size_t> far_rows(size_t first_visible, const Samples &samples) {
    const size_t length = samples.document_length();
    const size_t end = end_of_far(first_visible, length);
    std::vector<size_t> rows;
    for (size_t row = 0; row < samples.n_rows(); ++row) {
        if (!samples.is_sink(row) && row % length >= first_visible && row % length < end) {
            rows.push_back(row);
        }
    }
    return rows;
}

float mean_over(const std::vector<size_t> &rows, const std::function<float(size_t)> &term) {
    double sum = 0;
    for (const size_t row : rows) {
        sum += term(row);
    }
    return static_cast<float>(sum / static_cast<double>(rows.size()));
}

// The listed columns, then each group's energy, then zeros up to a width that the products take.
Matrix features_of(const Matrix &x, const std::vector<size_t> &columns) {
    const size_t n_groups = x.n_columns / kOrderGroup;
    Matrix energies(x.n_rows, round_up(n_groups, kColumnMultiple));
    for (size_t row = 0; row < x.n_rows; ++row) {
        for (size_t group = 0; group < n_groups; ++group) {
            energies[row][group] = codec::lossy::log_energy(x[row] + group * kOrderGroup);
        }
    }
    return side_by_side(x.columns_at(columns), energies);
}

// Returns the weights of a ridge regression that has an intercept, without it.
std::vector<float> regress(Matrix features, const Matrix &targets, Pool &pool) {
    constexpr float kMinEnergy = 1e-6F; // for a feature that never changes
    const auto n_rows = static_cast<float>(features.n_rows);
    std::vector<float> means(features.n_columns);
    for (size_t row = 0; row < features.n_rows; ++row) {
        for (size_t c = 0; c < means.size(); ++c) {
            means[c] += features[row][c] / n_rows;
        }
    }
    for (size_t row = 0; row < features.n_rows; ++row) {
        for (size_t c = 0; c < means.size(); ++c) {
            features[row][c] -= means[c];
        }
    }
    Matrix gram = transposed_product(features, features, &pool);
    const float ridge = kImportanceRidge + static_cast<float>(gram.n_rows) / n_rows;
    for (size_t c = 0; c < gram.n_rows; ++c) {
        gram[c][c] += ridge * gram[c][c] + kMinEnergy * n_rows;
    }
    return solve(gram, transposed_product(targets, features).transposed()).values;
}

} // namespace

void ImportanceFit::allow_for_growth(float growth) {
    for (float &weight : value_weights) {
        weight /= std::sqrt(growth);
    }
    intercept -= std::log2(growth) * std::accumulate(energy_weights.begin(), energy_weights.end(), 0.0F);
}

std::vector<float> ImportanceFit::weights_in(const std::vector<size_t> &order) const {
    std::vector<float> weights;
    for (const size_t group : order) {
        const float *first = &value_weights[group * kOrderGroup];
        weights.insert(weights.end(), first, first + kOrderGroup);
    }
    for (const size_t group : order) {
        weights.push_back(energy_weights[group]);
    }
    weights.push_back(intercept);
    weights.push_back(recency_weight);
    return weights;
}

float typical_cost(const Matrix &costs, size_t first_visible, const Samples &samples) {
    constexpr float kMinCost = 1e-20F; // for a layer that nothing depends on
    return kMinCost + mean_over(far_rows(first_visible, samples), [&](size_t row) { return costs.values[row]; });
}

ImportanceFit fit_importance(const Matrix &x, const std::vector<size_t> &groups, const Matrix &costs,
                             size_t first_visible, const Samples &samples, Pool &pool) {
    const std::vector<size_t> far = far_rows(first_visible, samples);
    const float mean_cost = typical_cost(costs, first_visible, samples);
    Matrix log_costs(far.size(), 1);
    for (size_t i = 0; i < far.size(); ++i) {
        log_costs[i][0] = kShrinkage * std::log2(costs.values[far[i]] / mean_cost + kMinRelativeCost);
    }
    std::vector<size_t> columns(std::min(x.n_columns, kMaxRegressedValues));
    for (size_t i = 0; i < columns.size(); ++i) {
        columns[i] = groups[i / kOrderGroup] * kOrderGroup + i % kOrderGroup;
    }
    const Matrix features = features_of(x, columns);
    const std::vector<float> weights = regress(features.rows_at(far), log_costs, pool);

    ImportanceFit fit;
    fit.value_weights.resize(x.n_columns);
    for (size_t i = 0; i < columns.size(); ++i) {
        fit.value_weights[columns[i]] = weights[i];
    }
    fit.energy_weights.assign(&weights[columns.size()], &weights[columns.size()] + groups.size());

    // The intercept gives the tokens that are far behind a mean importance of 1.
    const auto octaves_of = [&](size_t row) { return dot(features[row], weights.data(), weights.size()); };
    const float mean_octaves = mean_over(far, octaves_of);
    fit.intercept = -mean_octaves -
                    std::log2(mean_over(far, [&](size_t row) { return std::exp2(octaves_of(row) - mean_octaves); }));
    for (size_t row = 0; row < x.n_rows; ++row) {
        fit.of_rows.push_back(codec::lossy::importance_from(fit.intercept + octaves_of(row)));
    }

    // A token's cost is modelled as unit_cost * (importance + recency_weight * recency).
    float recent_cost = 0;
    float recency = 0;
    for (size_t row = 0; row < x.n_rows; ++row) {
        const size_t n_after = samples.document_length() - 1 - row % samples.document_length();
        if (!samples.is_sink(row) && n_after < kRecentTokens) {
            recent_cost += costs.values[row];
            recency += codec::lossy::recency(n_after);
        }
    }
    const float far_cost = mean_over(far, [&](size_t row) { return costs.values[row] / fit.of_rows[row]; });
    fit.unit_cost = std::max({far_cost, recent_cost / recency / kMaxRecencyWeight, kMinRelativeCost * mean_cost});
    fit.recency_weight = recent_cost / recency / fit.unit_cost;
    return fit;
}

} // namespace kvseq::calibrate
