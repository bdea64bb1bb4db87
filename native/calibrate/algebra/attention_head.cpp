#include "calibrate/algebra/attention_head.h"

#include "base/bytes.h"
#include "calibrate/algebra/softmax.h"

#include <cmath>

namespace kvseq::calibrate {
namespace {

// Turns one query's row of Q K^T into its attention weights. Returns the slope of each score against Q K^T.
std::vector<float> turn_into_weights(const ScoreTerms &terms, size_t query, float *weights) {
    const size_t n_cells = terms.mask.n_columns;
    const float *mask = terms.mask[query];
    std::vector<float> slopes(n_cells, terms.params.scale);
    for (size_t cell = 0; cell < n_cells; ++cell) {
        weights[cell] *= terms.params.scale;
    }
    if (terms.params.softcap != 0) {
        for (size_t cell = 0; cell < n_cells; ++cell) {
            const float squashed = std::tanh(weights[cell] / terms.params.softcap);
            weights[cell] = terms.params.softcap * squashed;
            slopes[cell] *= 1 - squashed * squashed;
        }
    }
    for (size_t cell = 0; cell < n_cells; ++cell) {
        weights[cell] += terms.mask_slope * mask[cell];
    }
    clamped_softmax(weights, n_cells, terms.sink);
    return slopes;
}

} // namespace

CachedHead::CachedHead(Matrix of_cells) : rows(std::move(of_cells)) {
    rows.n_rows = round_up(rows.n_rows, kColumnMultiple);
    rows.values.resize(rows.n_rows * rows.n_columns);
    columns = rows.transposed();
}

Matrix attend(const Matrix &queries, const ScoreTerms &terms, const CachedHead &keys, const CachedHead &values) {
    Matrix weights = product(queries, keys.columns);
    for (size_t query = 0; query < queries.n_rows; ++query) {
        turn_into_weights(terms, query, weights[query]);
    }
    return product(weights, values.rows);
}

HeadGradients differentiate_head(const Matrix &queries, const Matrix &output_gradient, const ScoreTerms &terms,
                                 const CachedHead &keys, const CachedHead &values) {
    Matrix weights = product(queries, keys.columns);
    Matrix score_gradients = product(output_gradient, values.columns);
    for (size_t query = 0; query < queries.n_rows; ++query) {
        const std::vector<float> slopes = turn_into_weights(terms, query, weights[query]);
        float *gradients = score_gradients[query];
        const float mean = dot(weights[query], gradients, slopes.size());
        for (size_t cell = 0; cell < slopes.size(); ++cell) {
            gradients[cell] = slopes[cell] * weights[query][cell] * (gradients[cell] - mean);
        }
    }
    return {product(score_gradients, keys.rows), transposed_product(score_gradients, queries),
            transposed_product(weights, output_gradient)};
}

} // namespace kvseq::calibrate
