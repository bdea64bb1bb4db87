// One query head's attention, and its derivative.
//
// With weights P = softmax(scale * Q K^T + mask), the output is P V. If G is the output's gradient, then
//
//     dV = P^T G,    dS = scale * P * (G V^T - each row's mean of that under P),    dQ = dS K,    dK = dS^T Q.
#pragma once

#include "calibrate/algebra/matrix.h"

namespace kvseq::calibrate {

// One KV head's keys or values, with a row for each cell and then zeros, up to a multiple of kColumnMultiple.
struct CachedHead {
    Matrix rows;
    Matrix columns; // the transpose

    CachedHead() = default;
    explicit CachedHead(Matrix of_cells);
};

// As ggml stores them in its node.
struct AttentionParams {
    float scale;
    float max_bias; // ALiBi's, or 0
    float softcap;  // 0 for none
};

// What one query head adds to its scores, besides Q K^T.
struct ScoreTerms {
    AttentionParams params;
    const Matrix &mask;
    float mask_slope;
    float sink; // the score of a learned sink, which has no value, or minus infinity
};

struct HeadGradients {
    Matrix queries;
    Matrix keys;
    Matrix values;
};

Matrix attend(const Matrix &queries, const ScoreTerms &terms, const CachedHead &keys, const CachedHead &values);

HeadGradients differentiate_head(const Matrix &queries, const Matrix &output_gradient, const ScoreTerms &terms,
                                 const CachedHead &keys, const CachedHead &values);

} // namespace kvseq::calibrate
