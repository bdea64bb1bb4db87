#include "calibrate/matrix.h"

#include "base/bytes.h"

#include <algorithm>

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

Matrix Matrix::column_range(size_t first, size_t count) const {
    Matrix range(n_rows, count);
    for (size_t row = 0; row < n_rows; ++row) {
        std::copy_n((*this)[row] + first, count, range[row]);
    }
    return range;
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
