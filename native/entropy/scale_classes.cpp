#include "entropy/scale_classes.h"

#include "base/cpu.h"
#include "entropy/tables.h"

#include <algorithm>
#include <cmath>

namespace kvseq::entropy {
namespace {

using rans::kGroup;

constexpr int kOffsets = kMostOffset - kLeastOffset + 1;

struct Costs {
    // A group whose magnitudes add up to S costs about fixed + S * slope bits: the two-sided geometric
    // law with the class's mean magnitude. Indexed by class - kLeastOffset, and flat past both ends.
    std::array<float, kClasses + kOffsets> fixed{}, slope{};
    std::array<std::array<std::array<float, rans::kSymbols>, kClasses>, kTails> exact{};

    Costs() {
        for (int i = 0; i < kClasses + kOffsets; ++i) {
            const int scale_class = std::clamp(i + kLeastOffset, 0, kClasses - 1);
            const rans::Table &table = tables_for(2)[scale_class];
            double mean = 0;
            for (int symbol = 0; symbol < static_cast<int>(rans::kSymbols); ++symbol) {
                mean += std::abs(symbol - kZeroSymbol) * (table.frequency(symbol) - 0.99) / rans::kTotal;
            }
            mean = shift_of(scale_class) ? std::exp2(scale_class / 4.0 - 4) - 0.1 : mean;
            const double ratio = (std::sqrt(1 + mean * mean) - 1) / mean;
            fixed[i] = static_cast<float>(kGroup * std::log2((1 + ratio) / (1 - ratio)));
            slope[i] = static_cast<float>(-std::log2(ratio));
        }
        for (size_t tail = 0; tail < kTails; ++tail) {
            for (int scale_class = 0; scale_class < kClasses; ++scale_class) {
                for (size_t symbol = 0; symbol < rans::kSymbols; ++symbol) {
                    exact[tail][scale_class][symbol] =
                        static_cast<float>(-std::log2(tables_for(tail)[scale_class].frequency(symbol)));
                }
            }
        }
    }
};

const Costs &costs() {
    static const Costs all;
    return all;
}

template <size_t N> int cheapest(const std::array<float, N> &cost) {
    return static_cast<int>(std::min_element(cost.begin(), cost.end()) - cost.begin());
}

void fit_groups(const std::vector<float> &sums, size_t stride, Classes &classes) {
    const Costs &table = costs();
    std::array<float, kOffsets> n_rows{};
    std::vector<float> by_offset(kOffsets * stride);
    for (size_t row = 0; row < classes.rows.size(); ++row) {
        const size_t offset = classes.rows[row] - kLeastOffset;
        n_rows[offset] += 1;
        for (size_t group = 0; group < stride; ++group) {
            by_offset[offset * stride + group] += sums[row * stride + group];
        }
    }
    for (size_t group = 0; group < classes.groups.size(); ++group) {
        std::array<float, kClasses> cost{};
        for (size_t offset = 0; offset < kOffsets; ++offset) {
            for (size_t c = 0; n_rows[offset] > 0 && c < kClasses; ++c) {
                cost[c] += n_rows[offset] * table.fixed[c + offset] +
                           by_offset[offset * stride + group] * table.slope[c + offset];
            }
        }
        classes.groups[group] = cheapest(cost);
    }
}

void fit_rows(const std::vector<float> &sums, size_t stride, Classes &classes) {
    const Costs &table = costs();
    std::array<float, kOffsets> fixed{};
    for (int offset = 0; offset < kOffsets; ++offset) {
        fixed[offset] = static_cast<float>(BitWriter::golomb_length(zigzag(offset + kLeastOffset), 1));
        for (const int scale_class : classes.groups) {
            fixed[offset] += table.fixed[scale_class + offset];
        }
    }
    for (size_t row = 0; row < classes.rows.size(); ++row) {
        std::array<float, kOffsets> cost = fixed;
        for (size_t group = 0; group < classes.groups.size(); ++group) {
            const float sum = sums[row * stride + group], *slope = &table.slope[classes.groups[group]];
            for (size_t offset = 0; offset < kOffsets; ++offset) {
                cost[offset] += sum * slope[offset];
            }
        }
        classes.rows[row] = cheapest(cost) + kLeastOffset;
    }
}

} // namespace

Classes fit_classes(const int16_t *values, Extent extent) {
    const size_t n_groups = extent.columns / kGroup;
    std::vector<float> sums(extent.rows * n_groups);
    Classes classes;
    classes.rows.resize(extent.rows);
    costs();
    vectorized([&] {
        size_t n_live = 0;
        for (size_t row = 0, at = 0; row < extent.rows; ++row) {
            for (size_t group = 0; group < n_groups; ++group, ++at) {
                int sum = 0;
#pragma GCC unroll 1
                for (size_t i = 0; i < kGroup; ++i) {
                    sum += std::abs(values[at * kGroup + i]);
                }
                sums[at] = static_cast<float>(sum);
                n_live = std::max(n_live, sum ? group + 1 : 0);
            }
        }
        classes.groups.resize(n_live);
        for (int pass = 0; pass < 2; ++pass) {
            fit_groups(sums, n_groups, classes);
            fit_rows(sums, n_groups, classes);
        }
    });
    return classes;
}

size_t fit_tail(const std::vector<int16_t> &symbols, const Bytes &contexts) {
    const size_t skip = contexts.size() > 512 ? 7 : 1; // a sample is enough
    std::array<std::array<uint32_t, rans::kSymbols>, kClasses> counts{};
    for (size_t group = 0; group < contexts.size(); group += skip) {
        for (size_t i = 0; i < kGroup; ++i) {
            ++counts[contexts[group]][symbols[group * kGroup + i]];
        }
    }
    std::array<float, kTails> cost{};
    for (size_t tail = 0; tail < kTails; ++tail) {
        for (size_t c = 0; c < kClasses; ++c) {
            for (size_t symbol = 0; symbol < rans::kSymbols; ++symbol) {
                cost[tail] += static_cast<float>(counts[c][symbol]) * costs().exact[tail][c][symbol];
            }
        }
    }
    return cheapest(cost);
}

} // namespace kvseq::entropy
