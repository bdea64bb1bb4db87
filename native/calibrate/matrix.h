// The dense linear algebra of fitting. Eigen stays behind this header; the large products use the
// codec's kernel, which has AVX2 even in a portable build.
#pragma once

#include "base/threads.h"
#include "kernels/gemm.h"

namespace kvseq::calibrate {

struct Matrix {
    size_t n_rows = 0, n_columns = 0;
    std::vector<float> values;

    Matrix() = default;
    Matrix(size_t rows, size_t columns) : n_rows(rows), n_columns(columns), values(rows * columns) {}

    float *operator[](size_t row) { return &values[row * n_columns]; }
    const float *operator[](size_t row) const { return &values[row * n_columns]; }
    Rows<float> rows() { return {values.data(), n_columns}; }
    Rows<const float> rows() const { return {values.data(), n_columns}; }

    // this += factor * other
    void add(const Matrix &other, float factor = 1);
    void scale(float factor);
    void add_to_diagonal(float amount);
    float mean_diagonal() const;
    Matrix transposed() const;
};

// In both, b's columns are a multiple of 16. Without a pool they run on this thread.
Matrix product(const Matrix &a, const Matrix &b, Pool *pool = nullptr);
// transpose(a) * b
Matrix gram(const Matrix &a, const Matrix &b, Pool *pool = nullptr);

// These take symmetric matrices, which all but principal_axes() need to be positive definite.
Matrix solve(const Matrix &a, const Matrix &b);
// As columns, largest eigenvalue first.
Matrix principal_axes(const Matrix &a);
// The lower-triangular S with transpose(S) * metric * S = identity.
Matrix unit_basis(const Matrix &metric);
// The `count` combinations, as columns, of inputs with Gram matrix `inputs` that best predict targets
// with which they have the products `cross`: reduced-rank regression.
Matrix best_predictors(const Matrix &inputs, const Matrix &cross, size_t count, Pool &pool);

} // namespace kvseq::calibrate
