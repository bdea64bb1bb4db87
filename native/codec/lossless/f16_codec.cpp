// An f16's exponent and mantissa are badly suited to prediction, so each value is split in two: the
// cell of a uniform grid that holds it, which is predicted and entropy-coded, and the further binary
// digits that its precision needs, which are noise and stored raw.
#include "base/cpu.h"
#include "codec/lossless/lossless.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace {

constexpr int kCellBits = 12;     // cell numbers stay within this many bits and a sign
constexpr int kMostGrid = 29;     // enough for the largest pattern, at 41 bits
constexpr size_t kLeastRows = 24; // fewer do not repay a predictor for each column

// |x| in units of 2^-24. Infinity and NaN continue the scale, as one more binade.
inline uint64_t magnitude(uint16_t half) {
    const uint32_t code = half & 0x7fff, ulp = std::max(code >> 10, 1U) - 1;
    return uint64_t{code - (ulp << 10)} << ulp;
}

inline int ulp_of(uint64_t magnitude) { return bit_width(magnitude | 1024) - 11; }

// Predicts a cell as mean + lean / 8 * (the cell above - mean).
struct Predictors {
    std::vector<int16_t> mean, lean;

    explicit Predictors(size_t columns) : mean(columns), lean(columns) {}

    // Adds `sign` times the prediction for a row.
    void apply(const int16_t *above, int sign, int16_t *row) const {
        for (size_t c = 0; c < mean.size(); ++c) {
            row[c] = static_cast<int16_t>(row[c] + sign * (mean[c] + ((lean[c] * (above[c] - mean[c]) + 4) >> 3)));
        }
    }
};

// A grid of about a third of a typical step between rows, unless the largest value needs a coarser one.
int choose_grid(const uint16_t *values, size_t rows, size_t width) {
    uint16_t largest = 0;
    for (size_t i = 0; i < rows * width; ++i) {
        largest = std::max<uint16_t>(largest, values[i] & 0x7fff);
    }
    const auto signed_value = [](uint16_t half) {
        return static_cast<int64_t>(magnitude(half)) * (half >> 15 ? -1 : 1);
    };
    size_t bits = 0, count = 0;
    for (size_t i = 0; i < rows * width; i += 13) {
        const int64_t step = signed_value(values[i]) - (i >= width ? signed_value(values[i - width]) : 0);
        bits += bit_width(std::abs(step));
        count += step != 0;
    }
    const int typical = count ? static_cast<int>((bits + count / 2) / count) - 2 : 0;
    return std::clamp(std::max(typical, bit_width(magnitude(largest)) - kCellBits), 0, kMostGrid);
}

Predictors fit_predictors(const std::vector<int16_t> &cells, entropy::Extent extent) {
    const size_t n = extent.columns;
    std::vector<float> sum(n), squares(n), products(n);
    for (size_t row = 1; row < extent.rows; ++row) {
        for (size_t c = 0; c < n; ++c) {
            const float value = cells[row * n + c], above = cells[(row - 1) * n + c];
            sum[c] += value;
            squares[c] += value * value + above * above;
            products[c] += 2 * value * above;
        }
    }
    Predictors fitted(n);
    const auto count = static_cast<float>(extent.rows - 1);
    for (size_t c = 0; c < n; ++c) {
        const float shared = 2 * sum[c] * sum[c] / count;
        const float correlation = (products[c] - shared) / std::max(squares[c] - shared, 1.0F);
        fitted.mean[c] = static_cast<int16_t>(std::lround(sum[c] / count));
        fitted.lean[c] = static_cast<int16_t>(std::lround(std::clamp(8 * correlation, 0.0F, 7.0F)));
    }
    return fitted;
}

} // namespace

Bytes encode_f16(const uint16_t *values, size_t rows, size_t width) {
    const entropy::Extent extent{rows, round_up(width, rans::kGroup)};
    const bool predicted = rows >= kLeastRows;
    std::vector<int16_t> cells(rows * extent.columns);
    BitWriter digits, side;
    int grid = 0;
    vectorized([&] {
        grid = choose_grid(values, rows, width);
        BitWriter local;
        for (size_t row = 0; row < rows; ++row) {
            for (size_t c = 0; c < width; ++c) {
                const uint16_t half = values[row * width + c];
                const uint64_t size = magnitude(half);
                const int ulp = ulp_of(size), count = std::max(grid - ulp, 0);
                cells[row * extent.columns + c] = static_cast<int16_t>(static_cast<int>(size >> grid) ^ -(half >> 15));
                local.bits(static_cast<uint32_t>(size >> ulp) & ((1U << count) - 1), count);
            }
        }
        digits = std::move(local);
        if (predicted) {
            const Predictors predictors = fit_predictors(cells, extent);
            for (size_t c = 0; c < width; ++c) {
                side.golomb(zigzag(predictors.mean[c]), 1);
                side.bits(predictors.lean[c], 3);
            }
            for (size_t row = rows; row-- > 0;) {
                int16_t *cell = &cells[row * extent.columns];
                predictors.apply(row ? cell - extent.columns : predictors.mean.data(), -1, cell);
            }
        }
    });
    Writer out;
    out.varint(grid);
    out.block(side.finish());
    out.block(entropy::encode_residuals(cells.data(), extent, predicted));
    out.raw(digits.finish());
    return std::move(out.bytes);
}

void decode_f16(View coded, size_t rows, size_t width, uint16_t *values) {
    const entropy::Extent extent{rows, round_up(width, rans::kGroup)};
    Reader in(coded);
    const int grid = static_cast<int>(in.varint(kMostGrid));
    Predictors predictors(extent.columns);
    if (const View stored = in.block(); stored.size) {
        BitReader side(stored);
        for (size_t c = 0; c < width; ++c) {
            predictors.mean[c] = static_cast<int16_t>(unzigzag(side.golomb(1)));
            predictors.lean[c] = static_cast<int16_t>(side.bits(3));
        }
        side.finish();
    }
    std::vector<int16_t> cells(rows * extent.columns);
    entropy::decode_residuals(in.block(), extent, cells.data());
    vectorized([&, grid] {
        BitReader digits(in.rest());
        for (size_t row = 0; row < rows; ++row) {
            int16_t *cell = &cells[row * extent.columns];
            predictors.apply(row ? cell - extent.columns : predictors.mean.data(), 1, cell);
            for (size_t c = 0; c < width; ++c) {
                // Take as many digits as could be needed, and give back those below the value's precision.
                const int sign = cell[c] >> 15;
                const uint64_t size = static_cast<uint64_t>(cell[c] ^ sign) << grid | digits.peek() >> 1 >> (63 - grid);
                const int ulp = ulp_of(size);
                digits.skip(std::max(grid - ulp, 0));
                values[row * width + c] = static_cast<uint16_t>((sign & 0x8000) | ((ulp << 10) + (size >> ulp)));
            }
        }
        digits.finish();
    });
}

} // namespace kvseq::codec
