// The functions of matrix.h that factorize a matrix. They work in double precision.
#include "calibrate/algebra/matrix.h"

#include "base/error.h"

#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>

namespace kvseq::calibrate {
namespace {

using RowMajorFloats = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Cholesky = Eigen::LLT<Eigen::MatrixXd>;

Eigen::MatrixXd to_eigen(const Matrix &matrix) {
    const auto n_rows = static_cast<Eigen::Index>(matrix.n_rows);
    const auto n_columns = static_cast<Eigen::Index>(matrix.n_columns);
    return Eigen::Map<const RowMajorFloats>(matrix.values.data(), n_rows, n_columns).cast<double>();
}

Matrix from_eigen(const Eigen::MatrixXd &matrix) {
    Matrix result(matrix.rows(), matrix.cols());
    Eigen::Map<RowMajorFloats>(result.values.data(), matrix.rows(), matrix.cols()) = matrix.cast<float>();
    return result;
}

// Finds the lower-triangular L for which a = L * transpose(L).
Cholesky factorize(const Eigen::MatrixXd &a) {
    Cholesky factor(a);
    if (factor.info() != Eigen::Success || !a.allFinite()) {
        fail(KVSEQ_ERR_MODEL, "cannot fit this model: its cache holds values that are not finite, or do not vary");
    }
    return factor;
}

} // namespace

Matrix principal_axes(const Matrix &a) {
    const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(to_eigen(a));
    // Eigen puts the smallest eigenvalue first.
    return from_eigen(solver.eigenvectors().rowwise().reverse());
}

double log_determinant(const Matrix &a) {
    return 2 * factorize(to_eigen(a)).matrixLLT().diagonal().array().log().sum();
}

Matrix solve(const Matrix &a, const Matrix &b) { return from_eigen(factorize(to_eigen(a)).solve(to_eigen(b))); }

Matrix whitening_basis(const Matrix &metric) {
    // The condition says that S * transpose(S) is the metric's inverse, so S is the Cholesky factor of that.
    const Eigen::MatrixXd a = to_eigen(metric);
    const Eigen::MatrixXd inverse = factorize(a).solve(Eigen::MatrixXd::Identity(a.rows(), a.cols()));
    return from_eigen(factorize(inverse).matrixL());
}

Matrix best_predictors(const Matrix &inputs, const Matrix &cross, size_t count, Pool &pool) {
    // Once the inputs are whitened, the best combinations are the leading singular vectors of their products with the
    // targets. The last step expresses those vectors in the original inputs.
    const Cholesky factor = factorize(to_eigen(inputs));
    const Matrix whitened_cross = from_eigen(factor.matrixL().solve(to_eigen(cross))).transposed();
    const Matrix axes = principal_axes(transposed_product(whitened_cross, whitened_cross, &pool));
    const Eigen::MatrixXd leading_axes = to_eigen(axes).leftCols(static_cast<Eigen::Index>(count));
    return from_eigen(factor.matrixU().solve(leading_axes));
}

} // namespace kvseq::calibrate
