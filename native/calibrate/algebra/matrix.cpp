#include "calibrate/algebra/matrix.h"

#include "base/bytes.h"

#include <Eigen/Core>

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {
namespace {

// One task computes this many rows of a product. gram() starts a task's columns at its first row.
constexpr size_t kRowsPerTask = 96;
static_assert(kRowsPerTask % kColumnMultiple == 0);

// Calls task(first_row, count) for consecutive blocks that cover all the rows. `pool` may be null.
void for_each_row_block(size_t n_rows, Pool *pool, const std::function<void(size_t, size_t)> &task) {
    const size_t n_blocks = ceil_div(n_rows, kRowsPerTask);
    const auto run_block = [&](size_t block) {
        const size_t first_row = block * kRowsPerTask;
        task(first_row, std::min(kRowsPerTask, n_rows - first_row));
    };
    if (pool) {
        pool->each(n_blocks, run_block);
        return;
    }
    for (size_t block = 0; block < n_blocks; ++block) {
        run_block(block);
    }
}

void mirror_upper_triangle(Matrix &square) {
    for (size_t i = 0; i < square.n_rows; ++i) {
        for (size_t j = 0; j < i; ++j) {
            square[i][j] = square[j][i];
        }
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

float Matrix::mean() const {
    return Eigen::VectorXf::Map(values.data(), static_cast<Eigen::Index>(values.size())).mean();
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
    // A band of rows at a time, so that each line of the result is written whole while it is cached.
    for (size_t first = 0; first < n_rows; first += kColumnMultiple) {
        const size_t last = std::min(first + kColumnMultiple, n_rows);
        for (size_t j = 0; j < n_columns; ++j) {
            for (size_t i = first; i < last; ++i) {
                flipped[j][i] = (*this)[i][j];
            }
        }
    }
    return flipped;
}

void Matrix::set_columns(size_t first, const Matrix &part) {
    for (size_t row = 0; row < n_rows; ++row) {
        std::copy_n(part[row], part.n_columns, (*this)[row] + first);
    }
}

Matrix Matrix::column_range(size_t first, size_t count) const {
    Matrix range(n_rows, count);
    for (size_t row = 0; row < n_rows; ++row) {
        std::copy_n((*this)[row] + first, count, range[row]);
    }
    return range;
}

Matrix Matrix::row_range(size_t first, size_t count) const {
    Matrix range(count, n_columns);
    std::copy_n((*this)[first], range.values.size(), range.values.begin());
    return range;
}

Matrix Matrix::rows_at(const std::vector<size_t> &indices) const {
    Matrix chosen(indices.size(), n_columns);
    for (size_t i = 0; i < indices.size(); ++i) {
        std::copy_n((*this)[indices[i]], n_columns, chosen[i]);
    }
    return chosen;
}

Matrix Matrix::columns_at(const std::vector<size_t> &indices) const {
    Matrix chosen(n_rows, indices.size());
    for (size_t row = 0; row < n_rows; ++row) {
        for (size_t i = 0; i < indices.size(); ++i) {
            chosen[row][i] = (*this)[row][indices[i]];
        }
    }
    return chosen;
}

Matrix side_by_side(const Matrix &left, const Matrix &right) {
    Matrix both(left.n_rows, left.n_columns + right.n_columns);
    for (size_t row = 0; row < both.n_rows; ++row) {
        std::copy_n(left[row], left.n_columns, both[row]);
        std::copy_n(right[row], right.n_columns, both[row] + left.n_columns);
    }
    return both;
}

Matrix weigh_rows(Matrix matrix, const std::vector<float> &weights) {
    for (size_t row = 0; row < matrix.n_rows; ++row) {
        const float factor = std::sqrt(weights[row]);
        for (size_t c = 0; c < matrix.n_columns; ++c) {
            matrix[row][c] *= factor;
        }
    }
    return matrix;
}

std::vector<float> column_mean_squares(const Matrix &matrix) {
    std::vector<float> mean_squares(matrix.n_columns);
    for (size_t row = 0; row < matrix.n_rows; ++row) {
        for (size_t c = 0; c < matrix.n_columns; ++c) {
            mean_squares[c] += matrix[row][c] * matrix[row][c] / static_cast<float>(matrix.n_rows);
        }
    }
    return mean_squares;
}

float dot(const float *a, const float *b, size_t count) {
    const auto size = static_cast<Eigen::Index>(count);
    return Eigen::VectorXf::Map(a, size).dot(Eigen::VectorXf::Map(b, size));
}

Matrix product(const Matrix &a, const Matrix &b, Pool *pool) {
    Matrix c(a.n_rows, b.n_columns);
    for_each_row_block(c.n_rows, pool, [&](size_t first_row, size_t count) {
        kernels::multiply_floats(a.rows().at(first_row), /*transposed=*/false, b.rows(), c.rows().at(first_row), count,
                                 c.n_columns, b.n_rows);
    });
    return c;
}

Matrix transposed_product(const Matrix &a, const Matrix &b, Pool *pool) {
    // A matrix's product with itself is symmetric, so only the upper triangle of that is computed.
    const bool is_symmetric = &a == &b;
    Matrix c(a.n_columns, b.n_columns);
    for_each_row_block(c.n_rows, pool, [&](size_t first_row, size_t count) {
        const size_t first_column = is_symmetric ? first_row : 0;
        kernels::multiply_floats(a.rows().at(0, first_row), /*transposed=*/true, b.rows().at(0, first_column),
                                 c.rows().at(first_row, first_column), count, c.n_columns - first_column, b.n_rows);
    });
    if (is_symmetric) {
        mirror_upper_triangle(c);
    }
    return c;
}

} // namespace kvseq::calibrate
