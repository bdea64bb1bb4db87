#include "codec/lossy/sensitivity_transform.h"

#include "base/cpu.h"
#include "kernels/gemm.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvseq::codec::lossy {
namespace {

// These two invert a matrix whose rows are multiplied by `scales`, and return the inverse transposed.

// Forward substitution, for version 1.
std::vector<float> invert_triangular(const kernels::WeightsI8 &basis, const float *scales) {
    constexpr size_t kVectorLanes = 8; // running on into the zeros above the diagonal saves a scalar tail
    const size_t size = basis.inputs;
    std::vector<float> inverse(size * size);
    std::vector<float> transposed(size * size);
    vectorized([&] {
        for (size_t i = 0; i < size; ++i) {
            float *__restrict row = &inverse[i * size];
            const float diagonal = basis.at(i, i);
            for (size_t k = 0; k < i; ++k) {
                const float factor = static_cast<float>(basis.at(i, k)) / diagonal;
                const float *earlier_row = &inverse[k * size];
                for (size_t j = 0; j < round_up(k + 1, kVectorLanes); ++j) {
                    row[j] -= factor * earlier_row[j];
                }
            }
            row[i] = 1 / (diagonal * scales[i]);
            for (size_t j = 0; j <= i; ++j) {
                transposed[j * size + i] = row[j];
            }
        }
    });
    return transposed;
}

// Clears column k of a row, and leaves there what the inverse has.
void eliminate(float *__restrict row, const float *__restrict pivot_row, size_t k, size_t size) {
    const float factor = row[k];
    for (size_t j = 0; j < size; ++j) {
        row[j] -= factor * pivot_row[j];
    }
    row[k] = -factor * pivot_row[k];
}

// Gauss-Jordan elimination in place, with partial pivoting. A singular matrix gives values that are not finite.
std::vector<float> invert_square(const kernels::WeightsI8 &basis, const float *scales) {
    const size_t size = basis.inputs;
    std::vector<float> values(size * size);
    const Rows<float> matrix{values.data(), size};
    for (size_t input = 0; input < size; ++input) {
        for (size_t output = 0; output < size; ++output) {
            matrix[input][output] = scales[output] * static_cast<float>(basis.at(output, input));
        }
    }
    std::vector<size_t> pivots(size);
    vectorized([&, matrix, size] {
        for (size_t k = 0; k < size; ++k) {
            pivots[k] = k;
            for (size_t i = k + 1; i < size; ++i) {
                pivots[k] = std::abs(matrix[i][k]) > std::abs(matrix[pivots[k]][k]) ? i : pivots[k];
            }
            std::swap_ranges(matrix[k], matrix[k] + (pivots[k] == k ? 0 : size), matrix[pivots[k]]);
            const float inverse_pivot = 1 / std::exchange(matrix[k][k], 1.0F);
            for (size_t j = 0; j < size; ++j) {
                matrix[k][j] *= inverse_pivot;
            }
            for (size_t i = 0; i < size; ++i) {
                if (i != k) {
                    eliminate(matrix[i], matrix[k], k, size);
                }
            }
        }
    });
    // Swapping a matrix's rows swaps its inverse's columns.
    for (size_t k = size; k-- > 0;) {
        for (size_t i = 0; i < size; ++i) {
            std::swap(matrix[i][k], matrix[i][pivots[k]]);
        }
    }
    return values;
}

} // namespace

SensitivityTransform::SensitivityTransform(const StageModel &model, const Slice &slice)
    : mean_(model.floats(StageModel::mean)), slice_(slice), is_triangular_(model.parts[StageModel::order].size == 0),
      column_in_x_(slice.width() / kOrderGroup) {
    for (size_t part = 0; part < slice.n_parts(); ++part) {
        const kernels::WeightsI8 basis = model.basis_weights(slice, part);
        const float *scales = model.floats(StageModel::basis_scale) + slice.part_offset(part);
        inverses_.push_back(is_triangular_ ? invert_triangular(basis, scales) : invert_square(basis, scales));
    }
    for (size_t column = 0; column < slice.width(); column += kOrderGroup) {
        column_in_x_[model.column_in_heads(column) / kOrderGroup] = column;
    }
}

void SensitivityTransform::apply(Rows<float> values, size_t count, Rows<float> out) const {
    vectorized([=, mean = mean_, width = slice_.width()] {
        for (size_t row = 0; row < count; ++row) {
            for (size_t c = 0; c < width; ++c) {
                values[row][c] -= mean[c];
            }
            std::fill_n(out[row], width, 0.0F);
        }
    });

    constexpr bool kValuesAreTransposed = false;
    for (size_t part = 0; part < slice_.n_parts(); ++part) {
        const size_t size = slice_.part_size(part);
        const size_t offset = slice_.part_offset(part);
        const Rows<const float> inverse{inverses_[part].data(), size};
        for (size_t output = 0; output < size; output += kOrderGroup) {
            // A triangular matrix's inverse is triangular too, so a group needs only the inputs up to its own end.
            const size_t n_inputs = is_triangular_ ? output + kOrderGroup : size;
            const size_t column = column_in_x_[(offset + output) / kOrderGroup];
            kernels::multiply_floats(values.at(0, offset), kValuesAreTransposed, inverse.at(0, output),
                                     out.at(0, column), count, kOrderGroup, n_inputs);
        }
    }
}

} // namespace kvseq::codec::lossy
