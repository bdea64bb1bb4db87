// The dense linear algebra of calibration. Eigen stays behind this header. The large products use the codec's kernel
// instead, which has AVX2 even in a portable build.
#pragma once

#include "base/threads.h"
#include "kernels/gemm.h"

#include <vector>

namespace kvseq::calibrate {

// The column count of a product's right-hand matrix must be a multiple of this.
constexpr size_t kColumnMultiple = 16;

// A row-major matrix, which starts as zeros.
struct Matrix {
    size_t n_rows = 0;
    size_t n_columns = 0;
    std::vector<float> values;

    Matrix() = default;
    Matrix(size_t rows, size_t columns) : n_rows(rows), n_columns(columns), values(rows * columns) {}

    float *operator[](size_t row) { return &values[row * n_columns]; }
    const float *operator[](size_t row) const { return &values[row * n_columns]; }
    Rows<float> rows() { return {values.data(), n_columns}; }
    Rows<const float> rows() const { return {values.data(), n_columns}; }

    // Adds `factor` times `other`, which has the same shape.
    void add(const Matrix &other, float factor = 1);
    void scale(float factor);
    void add_to_diagonal(float amount);
    float mean_diagonal() const;
    Matrix transposed() const;
    // Returns a copy of the columns [first, first + count).
    Matrix column_range(size_t first, size_t count) const;
};

// These return a * b and transpose(a) * b. Without a pool they run on the calling thread.
Matrix product(const Matrix &a, const Matrix &b, Pool *pool = nullptr);
Matrix transposed_product(const Matrix &a, const Matrix &b, Pool *pool = nullptr);

// Returns the eigenvectors of a symmetric matrix as columns, the one with the largest eigenvalue first.
Matrix principal_axes(const Matrix &a);

// The next three throw KVSEQ_ERR_MODEL unless their first argument, a symmetric matrix, is positive definite.

// Returns the x for which a * x = b.
Matrix solve(const Matrix &a, const Matrix &b);

// Returns the lower-triangular S for which transpose(S) * metric * S is the identity. In the basis of S's columns,
// the metric is plain squared error.
Matrix whitening_basis(const Matrix &metric);

// Reduced-rank regression of targets Y on inputs X, given `inputs` = transpose(X) * X and `cross` = transpose(X) * Y.
// Returns, as columns, the `count` linear combinations of the inputs from which the targets are best predicted.
Matrix best_predictors(const Matrix &inputs, const Matrix &cross, size_t count, Pool &pool);

} // namespace kvseq::calibrate
