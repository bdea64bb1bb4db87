// What the encoder and the decoder of f16 matrices agree on. docs/format.md fixes all of it, under "Lossless sections".
//
// An f16's exponent and mantissa are badly suited to prediction, so each value is taken as a fixed-point number, in
// units of 2^-24, and split in two. Its *cell*, on a uniform grid of 2^grid units, is predicted and entropy-coded. Its
// *digits*, the further bits that its precision needs, are noise and are stored raw. A negative value's cell is the
// complement of its magnitude's, which keeps -0 apart from +0.
#pragma once

#include "entropy/residuals.h"

#include <algorithm>

namespace kvseq::codec::f16 {

constexpr int kMantissaBits = 10;
constexpr uint16_t kSignBit = 0x8000;
constexpr uint16_t kMagnitudeBits = 0x7fff;

// The coarsest grid. The largest pattern has 41 bits in fixed point, which this brings down to 12.
constexpr int kMaxGrid = 29;

// Gives log2 of the distance between neighbouring f16s at this fixed-point magnitude.
inline int ulp_bits(uint64_t magnitude) { return bit_width(magnitude | (1U << kMantissaBits)) - (kMantissaBits + 1); }

// Gives how many digits a value has: the bits below the grid that are within its precision.
inline int count_digits(int grid, int ulp) { return std::max(grid - ulp, 0); }

// Gives |value| in units of 2^-24. Infinity and NaN continue the scale, as one more binade.
inline uint64_t to_fixed_point(uint16_t value) {
    // Subnormals and the first binade share an ulp of 1. Taking all but 1 off the exponent leaves the implicit bit.
    const uint32_t bits = value & kMagnitudeBits;
    const uint32_t ulp = std::max(bits >> kMantissaBits, 1U) - 1;
    return uint64_t{bits - (ulp << kMantissaBits)} << ulp;
}

// The inverse of to_fixed_point(), given the magnitude's ulp_bits(). The bits below that are dropped.
inline uint16_t from_fixed_point(uint64_t magnitude, int ulp) {
    return static_cast<uint16_t>((ulp << kMantissaBits) + (magnitude >> ulp));
}

// The cells are padded with zeros to whole groups of columns.
inline entropy::Extent extent_of_cells(size_t rows, size_t width) { return {rows, round_up(width, rans::kGroupSize)}; }

// A column's mean is stored in Exp-Golomb of this order, and its slope, in eighths, in this many bits.
constexpr int kMeanOrder = 1;
constexpr int kSlopeBits = 3;

// For each column, predicts a cell as mean + slope / 8 * (the cell above - mean).
struct Predictors {
    std::vector<int16_t> means;
    std::vector<int16_t> slopes;

    // Starts with predictors that predict zero.
    explicit Predictors(size_t columns) : means(columns), slopes(columns) {}

    // Gives the cells that a row is predicted from. The first row has the means above it.
    const int16_t *cells_above(const int16_t *cells, size_t row) const {
        return row == 0 ? means.data() : cells + (row - 1) * means.size();
    }

    int predict(size_t column, int above) const {
        constexpr int kHalf = 1 << (kSlopeBits - 1);
        return means[column] + ((slopes[column] * (above - means[column]) + kHalf) >> kSlopeBits);
    }
};

} // namespace kvseq::codec::f16
