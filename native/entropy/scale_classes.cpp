// A group's cost under a class is estimated from the sum of its magnitudes alone. The classes and the offsets are then
// fitted in turn, each with the other held fixed.
#include "entropy/scale_classes.h"

#include "base/cpu.h"

#include <algorithm>
#include <cmath>

namespace kvseq::entropy {
namespace {

using rans::kGroupSize;

// The offsets that are tried for a row: from 8 octaves below its columns' scale to nearly 4 above. The code indexes
// them from zero, as offset - kMinOffset.
constexpr int kMinOffset = -32;
constexpr int kMaxOffset = 15;
constexpr int kOffsets = kMaxOffset - kMinOffset + 1;

// How many times the classes and then the offsets are fitted.
constexpr int kPasses = 2;
// The offsets' Exp-Golomb order is chosen after the offsets, so their cost is reckoned at this one.
constexpr int kAssumedOffsetOrder = 1;
// The classes are fitted before the tail is, under this middling one.
constexpr size_t kAssumedTail = 2;

// Gives the mean magnitude of the integers that a class's table expects.
double mean_magnitude(int scale_class) {
    if (shift_of(scale_class) > 0) {
        // At this scale the mean is that of the unquantized values, less what the dead zone takes.
        constexpr double kDeadZoneLoss = 0.1;
        return std::exp2(static_cast<double>(scale_class) / kClassesPerOctave - kOctavesBelowOne) - kDeadZoneLoss;
    }
    // Every symbol has a slot, however unlikely it is, which would swamp the mean of the smallest classes. Nearly all
    // of that slot is taken off, but not all, so that the mean stays positive.
    constexpr double kGuaranteedSlot = 0.99;
    const rans::Table &table = tables_for(kAssumedTail)[scale_class];
    double mean = 0;
    for (int symbol = 0; symbol < static_cast<int>(rans::kAlphabetSize); ++symbol) {
        mean += std::abs(symbol - kZeroSymbol) * (table.frequency(symbol) - kGuaranteedSlot) / rans::kTotalSlots;
    }
    return mean;
}

struct Costs {
    // A group whose magnitudes add up to S costs about base_bits + S * bits_per_unit. That is exact for the two-sided
    // geometric distribution with the class's mean magnitude. The index is a class plus an offset's index, and the
    // costs are flat past both ends, where contexts are clamped.
    std::array<float, kClasses + kOffsets> base_bits{};
    std::array<float, kClasses + kOffsets> bits_per_unit{};
    // The bits of a symbol, less a constant, by tail, class and symbol.
    std::array<std::array<std::array<float, rans::kAlphabetSize>, kClasses>, kTails> symbol_bits{};

    Costs() {
        for (int i = 0; i < kClasses + kOffsets; ++i) {
            // The distribution is P(v) = (1 - ratio) / (1 + ratio) * ratio^|v|.
            const double mean = mean_magnitude(std::clamp(i + kMinOffset, 0, kClasses - 1));
            const double ratio = (std::sqrt(1 + mean * mean) - 1) / mean;
            base_bits[i] = static_cast<float>(kGroupSize * std::log2((1 + ratio) / (1 - ratio)));
            bits_per_unit[i] = static_cast<float>(-std::log2(ratio));
        }
        for (size_t tail = 0; tail < kTails; ++tail) {
            for (int scale_class = 0; scale_class < kClasses; ++scale_class) {
                const rans::Table &table = tables_for(tail)[scale_class];
                for (size_t symbol = 0; symbol < rans::kAlphabetSize; ++symbol) {
                    symbol_bits[tail][scale_class][symbol] = static_cast<float>(-std::log2(table.frequency(symbol)));
                }
            }
        }
    }
};

const Costs &shared_costs() {
    static const Costs costs;
    return costs;
}

template <size_t N> int index_of_min(const std::array<float, N> &bits) {
    return static_cast<int>(std::min_element(bits.begin(), bits.end()) - bits.begin());
}

// Positive floats sort as their bits do. With the index in place of the lowest bits, one minimum of integers finds it,
// and that vectorizes.
int index_of_min_positive(const std::array<float, kOffsets> &bits) {
    constexpr int32_t kIndexMask = 63;
    static_assert(kOffsets <= kIndexMask + 1);
    int32_t least = INT32_MAX;
#pragma GCC unroll 1
    for (int32_t i = 0; i < kOffsets; ++i) {
        least = std::min(least, (load<int32_t>(&bits[i]) & ~kIndexMask) | i);
    }
    return least & kIndexMask;
}

// Fills `sums` with the sum of each group's magnitudes, row by row. Returns how many groups of columns there are up to
// the last that is not all zero.
size_t sum_magnitudes(const int16_t *values, size_t n_rows, size_t n_groups, std::vector<float> &sums) {
    size_t n_coded_groups = 0;
    for (size_t row = 0; row < n_rows; ++row) {
        for (size_t group = 0; group < n_groups; ++group) {
            const size_t index = row * n_groups + group;
            int sum = 0;
#pragma GCC unroll 1 // Left as a loop, this becomes one vector operation.
            for (size_t i = 0; i < kGroupSize; ++i) {
                sum += std::abs(values[index * kGroupSize + i]);
            }
            sums[index] = static_cast<float>(sum);
            n_coded_groups = std::max(n_coded_groups, sum != 0 ? group + 1 : 0);
        }
    }
    return n_coded_groups;
}

// Chooses each group's class, given the rows' offsets. `sums` has `n_groups` entries for each row.
void fit_group_classes(const Costs &costs, const std::vector<float> &sums, size_t n_groups, ScaleClasses &classes) {
    // The cost is linear in the sums, so the rows that share an offset can be added up first.
    std::array<float, kOffsets> n_rows_at{};
    std::vector<float> sums_at(kOffsets * n_groups);
    for (size_t row = 0; row < classes.row_offsets.size(); ++row) {
        const size_t offset = classes.row_offsets[row] - kMinOffset;
        n_rows_at[offset] += 1;
        for (size_t group = 0; group < n_groups; ++group) {
            sums_at[offset * n_groups + group] += sums[row * n_groups + group];
        }
    }

    for (size_t group = 0; group < classes.group_classes.size(); ++group) {
        std::array<float, kClasses> bits{};
        for (size_t offset = 0; offset < kOffsets; ++offset) {
            if (n_rows_at[offset] == 0) {
                continue;
            }
            const float sum = sums_at[offset * n_groups + group];
            for (size_t scale_class = 0; scale_class < kClasses; ++scale_class) {
                bits[scale_class] += n_rows_at[offset] * costs.base_bits[scale_class + offset] +
                                     sum * costs.bits_per_unit[scale_class + offset];
            }
        }
        classes.group_classes[group] = index_of_min(bits);
    }
}

// Chooses each row's offset, given the groups' classes.
void fit_row_offsets(const Costs &costs, const std::vector<float> &sums, size_t n_groups, ScaleClasses &classes) {
    // What a row of zeros would cost at each offset, with the offset's own code.
    std::array<float, kOffsets> base_bits{};
    for (int offset = 0; offset < kOffsets; ++offset) {
        const int code_bits = BitWriter::golomb_length(zigzag(offset + kMinOffset), kAssumedOffsetOrder);
        base_bits[offset] = static_cast<float>(code_bits);
        for (const int scale_class : classes.group_classes) {
            base_bits[offset] += costs.base_bits[scale_class + offset];
        }
    }

    for (size_t row = 0; row < classes.row_offsets.size(); ++row) {
        std::array<float, kOffsets> bits = base_bits;
        for (size_t group = 0; group < classes.group_classes.size(); ++group) {
            const float sum = sums[row * n_groups + group];
            const float *bits_per_unit = &costs.bits_per_unit[classes.group_classes[group]];
            for (size_t offset = 0; offset < kOffsets; ++offset) {
                bits[offset] += sum * bits_per_unit[offset];
            }
        }
        classes.row_offsets[row] = index_of_min_positive(bits) + kMinOffset;
    }
}

} // namespace

ScaleClasses fit_classes(const int16_t *values, Extent extent) {
    const Costs &costs = shared_costs();
    const size_t n_groups = extent.columns / kGroupSize;
    std::vector<float> sums(extent.rows * n_groups);
    ScaleClasses classes;
    classes.row_offsets.resize(extent.rows);
    vectorized([&] {
        classes.group_classes.resize(sum_magnitudes(values, extent.rows, n_groups, sums));
        for (int pass = 0; pass < kPasses; ++pass) {
            fit_group_classes(costs, sums, n_groups, classes);
            fit_row_offsets(costs, sums, n_groups, classes);
        }
    });
    return classes;
}

size_t fit_tail(const std::vector<int16_t> &symbols, const Bytes &contexts) {
    // A sample of a large matrix is enough. The stride is prime, so that it seldom lands on the same columns each row.
    constexpr size_t kMaxGroupsUnsampled = 512;
    constexpr size_t kSampleStride = 7;
    const size_t stride = contexts.size() > kMaxGroupsUnsampled ? kSampleStride : 1;

    std::array<std::array<uint32_t, rans::kAlphabetSize>, kClasses> counts{};
    for (size_t group = 0; group < contexts.size(); group += stride) {
        for (size_t i = 0; i < kGroupSize; ++i) {
            ++counts[contexts[group]][symbols[group * kGroupSize + i]];
        }
    }

    const Costs &costs = shared_costs();
    std::array<float, kTails> bits{};
    for (size_t tail = 0; tail < kTails; ++tail) {
        for (size_t scale_class = 0; scale_class < kClasses; ++scale_class) {
            for (size_t symbol = 0; symbol < rans::kAlphabetSize; ++symbol) {
                bits[tail] +=
                    static_cast<float>(counts[scale_class][symbol]) * costs.symbol_bits[tail][scale_class][symbol];
            }
        }
    }
    return index_of_min(bits);
}

} // namespace kvseq::entropy
