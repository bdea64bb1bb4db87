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

    float *operator[](size_t row) { return values.data() + row * n_columns; }
    const float *operator[](size_t row) const { return values.data() + row * n_columns; }
    Rows<float> rows() { return {values.data(), n_columns}; }
    Rows<const float> rows() const { return {values.data(), n_columns}; }

    // Adds `factor` times `other`, which has the same shape.
    void add(const Matrix &other, float factor = 1);
    void scale(float factor);
    void add_to_diagonal(float amount);
    float mean() const;
    float mean_diagonal() const;
    Matrix transposed() const;
    // Copies all of `part`, which has the same rows, to the columns from `first` on.
    void set_columns(size_t first, const Matrix &part);
    // These return a copy of the rows or the columns [first, first + count), or of those that are listed.
    Matrix row_range(size_t first, size_t count) const;
    Matrix column_range(size_t first, size_t count) const;
    Matrix rows_at(const std::vector<size_t> &indices) const;
    Matrix columns_at(const std::vector<size_t> &indices) const;
};

// `right` has the same rows as `left`, or no columns.
Matrix side_by_side(const Matrix &left, const Matrix &right);

// Multiplies each row by the square root of its weight, which weighs it in a sum of squares.
Matrix weigh_rows(Matrix matrix, const std::vector<float> &weights);
std::vector<float> column_mean_squares(const Matrix &matrix);

float dot(const float *a, const float *b, size_t count);

// These return a * b and transpose(a) * b. Without a pool they run on the calling thread.
Matrix product(const Matrix &a, const Matrix &b, Pool *pool = nullptr);
Matrix transposed_product(const Matrix &a, const Matrix &b, Pool *pool = nullptr);

// Returns the eigenvectors of a symmetric matrix as columns, the one with the largest eigenvalue first.
Matrix principal_axes(const Matrix &a);

// The others throw KVSEQ_ERR_MODEL unless their first argument, a symmetric matrix, is positive definite.

double log_determinant(const Matrix &a);

// Returns the x for which a * x = b.
Matrix solve(const Matrix &a, const Matrix &b);

// Returns the lower-triangular S for which transpose(S) * metric * S is the identity. In the basis of S's columns,
// the metric is plain squared error.
Matrix whitening_basis(const Matrix &metric);

// Reduced-rank regression of targets Y on inputs X, given `inputs` = transpose(X) * X and `cross` = transpose(X) * Y.
// Returns, as columns, the `count` linear combinations of the inputs from which the targets are best predicted.
Matrix best_predictors(const Matrix &inputs, const Matrix &cross, size_t count, Pool &pool);

} // namespace kvseq::calibrate
