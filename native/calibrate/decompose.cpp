// The part of matrix.h that uses Eigen, which is slow to compile.
#include "calibrate/matrix.h"

#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>

namespace kvseq::calibrate {
namespace {

using Dense = Eigen::MatrixXd;
using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Dense dense(const Matrix &m) {
    return Eigen::Map<const RowMajor>(m.values.data(), static_cast<Eigen::Index>(m.n_rows),
                                      static_cast<Eigen::Index>(m.n_columns))
        .cast<double>();
}

Matrix plain(const Dense &m) {
    Matrix out(m.rows(), m.cols());
    Eigen::Map<RowMajor>(out.values.data(), m.rows(), m.cols()) = m.cast<float>();
    return out;
}

Eigen::LLT<Dense> cholesky(const Dense &a) {
    Eigen::LLT<Dense> factor(a);
    if (factor.info() != Eigen::Success || !a.allFinite()) {
        fail(KVSEQ_ERR_MODEL, "cannot fit this model: its cache holds values that are not finite, or do not vary");
    }
    return factor;
}

} // namespace

Matrix solve(const Matrix &a, const Matrix &b) { return plain(cholesky(dense(a)).solve(dense(b))); }

Matrix principal_axes(const Matrix &a) {
    const Eigen::SelfAdjointEigenSolver<Dense> solver(dense(a));
    return plain(solver.eigenvectors().rowwise().reverse());
}

Matrix unit_basis(const Matrix &metric) {
    const Dense a = dense(metric);
    return plain(cholesky(cholesky(a).solve(Dense::Identity(a.rows(), a.cols()))).matrixL());
}

Matrix best_predictors(const Matrix &inputs, const Matrix &cross, size_t count, Pool &pool) {
    const Eigen::LLT<Dense> factor = cholesky(dense(inputs));
    const Matrix whitened = plain(factor.matrixL().solve(dense(cross))).transposed();
    const Dense axes =
        dense(principal_axes(gram(whitened, whitened, &pool))).leftCols(static_cast<Eigen::Index>(count));
    return plain(factor.matrixU().solve(axes));
}

} // namespace kvseq::calibrate
