// Decodes an f16 matrix. The format fixes everything here.
#include "base/cpu.h"
#include "codec/lossless/f16_codec.h"
#include "codec/lossless/f16_format.h"

namespace kvseq::codec {
namespace f16 {
namespace {

Predictors read_predictors(View stored, size_t width, size_t n_columns) {
    Predictors predictors(n_columns);
    if (stored.size == 0) {
        return predictors;
    }
    BitReader in(stored);
    for (size_t column = 0; column < width; ++column) {
        predictors.means[column] = static_cast<int16_t>(unzigzag(in.golomb(kMeanOrder)));
        predictors.slopes[column] = static_cast<int16_t>(in.bits(kSlopeBits));
    }
    in.finish();
    return predictors;
}

// Turns a row of residuals into cells.
void add_prediction(const Predictors &predictors, const int16_t *above, int16_t *row) {
    for (size_t column = 0; column < predictors.means.size(); ++column) {
        row[column] = static_cast<int16_t>(row[column] + predictors.predict(column, above[column]));
    }
}

inline uint16_t join_value(int16_t cell, int grid, BitReader &digits) {
    const int sign_mask = cell >> 15; // all ones if the value is negative
    const auto magnitude_cell = static_cast<uint64_t>(cell ^ sign_mask);

    // How many digits there are depends on the magnitude, which may depend on them. So this looks at as many as there
    // could be, and consumes those within the value's precision. It shifts twice, because `grid` may be 0.
    const uint64_t next_digits = (digits.peek() >> 1) >> (63 - grid);
    const uint64_t magnitude = (magnitude_cell << grid) | next_digits;
    const int ulp = ulp_bits(magnitude);
    digits.skip(count_digits(grid, ulp));
    return static_cast<uint16_t>((sign_mask & kSignBit) | from_fixed_point(magnitude, ulp));
}

} // namespace
} // namespace f16

void decode_f16(View coded, size_t rows, size_t width, uint16_t *values) {
    const entropy::Extent extent = f16::extent_of_cells(rows, width);
    Reader in(coded);
    const int grid = static_cast<int>(in.varint(f16::kMaxGrid));
    const f16::Predictors predictors = f16::read_predictors(in.block(), width, extent.columns);
    std::vector<int16_t> cells(rows * extent.columns);
    entropy::decode_residuals(in.block(), extent, cells.data());

    vectorized([&, grid] {
        BitReader digits(in.rest());
        for (size_t row = 0; row < rows; ++row) {
            int16_t *row_cells = &cells[row * extent.columns];
            f16::add_prediction(predictors, predictors.cells_above(cells.data(), row), row_cells);
            for (size_t column = 0; column < width; ++column) {
                values[row * width + column] = f16::join_value(row_cells[column], grid, digits);
            }
        }
        digits.finish();
    });
}

} // namespace kvseq::codec
