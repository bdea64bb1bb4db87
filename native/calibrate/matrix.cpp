#include "calibrate/matrix.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

constexpr size_t kStrip = 96; // output rows for one task

void each_strip(size_t n_rows, Pool *pool, const std::function<void(size_t, size_t)> &task) {
    const auto strip = [&](size_t i) { task(i * kStrip, std::min(kStrip, n_rows - i * kStrip)); };
    if (pool) {
        pool->each(count_of(n_rows, kStrip), strip);
    }
    for (size_t i = 0; !pool && i < count_of(n_rows, kStrip); ++i) {
        strip(i);
    }
}

} // namespace

void Matrix::add(const Matrix &other, float factor) {
    for (size_t i = 0; i < values.size(); ++i) {
        values[i] += factor * other.values[i];
    }
}

void Matrix::scale(float factor) {
    for (float &value : values) {
        value *= factor;
    }
}

void Matrix::add_to_diagonal(float amount) {
    for (size_t i = 0; i < n_rows; ++i) {
        (*this)[i][i] += amount;
    }
}

float Matrix::mean_diagonal() const {
    float sum = 0;
    for (size_t i = 0; i < n_rows; ++i) {
        sum += (*this)[i][i];
    }
    return sum / static_cast<float>(n_rows);
}

Matrix Matrix::transposed() const {
    Matrix flipped(n_columns, n_rows);
    for (size_t i = 0; i < n_rows; ++i) {
        for (size_t j = 0; j < n_columns; ++j) {
            flipped[j][i] = (*this)[i][j];
        }
    }
    return flipped;
}

Matrix product(const Matrix &a, const Matrix &b, Pool *pool) {
    Matrix c(a.n_rows, b.n_columns);
    each_strip(c.n_rows, pool, [&](size_t row, size_t count) {
        kernels::multiply_floats(a.rows().at(row), false, b.rows(), c.rows().at(row), count, c.n_columns, b.n_rows);
    });
    return c;
}

Matrix gram(const Matrix &a, const Matrix &b, Pool *pool) {
    const bool symmetric = &a == &b;
    Matrix c(a.n_columns, b.n_columns);
    each_strip(c.n_rows, pool, [&](size_t row, size_t count) {
        const size_t first = symmetric ? row : 0;
        kernels::multiply_floats(a.rows().at(0, row), true, b.rows().at(0, first), c.rows().at(row, first), count,
                                 c.n_columns - first, b.n_rows);
    });
    for (size_t i = 0; symmetric && i < c.n_rows; ++i) {
        for (size_t j = 0; j < i; ++j) {
            c[i][j] = c[j][i];
        }
    }
    return c;
}

} // namespace kvseq::calibrate
