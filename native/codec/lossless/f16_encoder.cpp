// Encodes an f16 matrix. The grid and the predictors are stored, so the format does not fix how they are chosen.
#include "base/cpu.h"
#include "codec/lossless/f16_codec.h"
#include "codec/lossless/f16_format.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace f16 {
namespace {

// Cells stay within this many bits and a sign, so that their residuals stay within entropy::kMaxResidual.
constexpr int kMaxCellBits = 12;
// Fewer rows than this do not repay a predictor for each column, nor the sorting of the columns.
constexpr size_t kMinRowsToPredict = 24;

int64_t to_signed_fixed_point(uint16_t value) {
    const auto magnitude = static_cast<int64_t>(to_fixed_point(value));
    return (value & kSignBit) != 0 ? -magnitude : magnitude;
}

// Gives the grid whose cells are about a third of a typical change from one row to the next. On a finer grid the low
// bits would be noise, and on a coarser one the digits would not be.
int grid_for_typical_change(const uint16_t *values, size_t rows, size_t width) {
    // A sample is enough. The stride is prime, so that it reaches every column of the usual widths.
    constexpr size_t kSampleStride = 13;
    // A change of n bits is about 3/4 of 2^n, and a third of that is 2^(n - 2).
    constexpr int kBitsAboveGrid = 2;

    size_t total_bits = 0;
    size_t n_changes = 0;
    for (size_t i = 0; i < rows * width; i += kSampleStride) {
        const int64_t above = i >= width ? to_signed_fixed_point(values[i - width]) : 0;
        const int64_t change = to_signed_fixed_point(values[i]) - above;
        total_bits += bit_width(std::abs(change));
        n_changes += change != 0 ? 1 : 0;
    }
    if (n_changes == 0) {
        return 0;
    }
    const auto mean_bits = static_cast<int>((total_bits + n_changes / 2) / n_changes);
    return mean_bits - kBitsAboveGrid;
}

// Gives the finest grid on which every cell fits in kMaxCellBits.
int grid_for_largest_value(const uint16_t *values, size_t count) {
    uint16_t largest = 0;
    for (size_t i = 0; i < count; ++i) {
        largest = std::max<uint16_t>(largest, values[i] & kMagnitudeBits);
    }
    return bit_width(to_fixed_point(largest)) - kMaxCellBits;
}

int choose_grid(const uint16_t *values, size_t rows, size_t width) {
    const int grid =
        std::max(grid_for_typical_change(values, rows, width), grid_for_largest_value(values, rows * width));
    return std::clamp(grid, 0, kMaxGrid);
}

// Fills `cells`, and returns the digits.
Bytes split_values(const uint16_t *values, size_t width, int grid, entropy::Extent extent, int16_t *cells) {
    BitWriter digits;
    for (size_t row = 0; row < extent.rows; ++row) {
        for (size_t column = 0; column < width; ++column) {
            const uint16_t value = values[row * width + column];
            const uint64_t magnitude = to_fixed_point(value);
            const int sign_mask = -(value >> 15); // all ones if the value is negative
            cells[row * extent.columns + column] =
                static_cast<int16_t>(static_cast<int>(magnitude >> grid) ^ sign_mask);

            const int ulp = ulp_bits(magnitude);
            const int n_digits = count_digits(grid, ulp);
            digits.bits(static_cast<uint32_t>(magnitude >> ulp) & ((1U << n_digits) - 1), n_digits);
        }
    }
    return digits.finish();
}

// Fits each column by Burg's method: the slope is the covariance of neighbouring rows over their mean variance.
Predictors fit_predictors(const std::vector<int16_t> &cells, entropy::Extent extent) {
    const size_t n_columns = extent.columns;
    std::vector<float> sums(n_columns);
    std::vector<float> squares(n_columns);
    std::vector<float> products(n_columns);
    for (size_t row = 1; row < extent.rows; ++row) {
        for (size_t column = 0; column < n_columns; ++column) {
            const float cell = cells[row * n_columns + column];
            const float above = cells[(row - 1) * n_columns + column];
            sums[column] += cell;
            squares[column] += cell * cell + above * above;
            products[column] += 2 * cell * above;
        }
    }

    constexpr float kEighths = 1 << kSlopeBits;
    Predictors predictors(n_columns);
    const auto n_pairs = static_cast<float>(extent.rows - 1);
    for (size_t column = 0; column < n_columns; ++column) {
        const float due_to_mean = 2 * sums[column] * sums[column] / n_pairs;
        const float slope = (products[column] - due_to_mean) / std::max(squares[column] - due_to_mean, 1.0F);
        predictors.means[column] = static_cast<int16_t>(std::lround(sums[column] / n_pairs));
        predictors.slopes[column] = static_cast<int16_t>(std::lround(std::clamp(kEighths * slope, 0.0F, kEighths - 1)));
    }
    return predictors;
}

Bytes write_predictors(const Predictors &predictors, size_t width) {
    BitWriter out;
    for (size_t column = 0; column < width; ++column) {
        out.golomb(zigzag(predictors.means[column]), kMeanOrder);
        out.bits(predictors.slopes[column], kSlopeBits);
    }
    return out.finish();
}

// Turns cells into residuals. It works upwards, so that the row above each one still holds cells.
void subtract_predictions(const Predictors &predictors, entropy::Extent extent, int16_t *cells) {
    for (size_t row = extent.rows; row-- > 0;) {
        const int16_t *above = predictors.cells_above(cells, row);
        int16_t *row_cells = cells + row * extent.columns;
        for (size_t column = 0; column < extent.columns; ++column) {
            row_cells[column] = static_cast<int16_t>(row_cells[column] - predictors.predict(column, above[column]));
        }
    }
}

} // namespace
} // namespace f16

Bytes encode_f16(const uint16_t *values, size_t rows, size_t width) {
    const entropy::Extent extent = f16::extent_of_cells(rows, width);
    const bool has_enough_rows = rows >= f16::kMinRowsToPredict;
    std::vector<int16_t> cells(rows * extent.columns);
    int grid = 0;
    Bytes digits;
    Bytes stored_predictors;
    vectorized([&] {
        grid = f16::choose_grid(values, rows, width);
        digits = f16::split_values(values, width, grid, extent, cells.data());
        if (has_enough_rows) {
            const f16::Predictors predictors = f16::fit_predictors(cells, extent);
            stored_predictors = f16::write_predictors(predictors, width);
            f16::subtract_predictions(predictors, extent, cells.data());
        }
    });

    Writer out;
    out.varint(grid);
    out.block(stored_predictors);
    out.block(entropy::encode_residuals(cells.data(), extent, /*sort_columns=*/has_enough_rows));
    out.raw(digits);
    return std::move(out.bytes);
}

} // namespace kvseq::codec
