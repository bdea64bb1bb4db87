// Encodes residuals. Any order of columns, classes and tail would decode; these are chosen to make the result short.
//
// `#pragma GCC unroll 1` keeps a loop over a group from being unrolled, so that GCC makes it one vector operation.
#include "base/cpu.h"
#include "entropy/residual_format.h"
#include "entropy/residuals.h"
#include "entropy/scale_classes.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace kvseq::entropy {
namespace {

using rans::kGroupSize;

// Gives the group that each column goes to, when the columns are ranked by falling scale.
std::vector<uint32_t> group_columns_by_scale(const int16_t *values, Extent extent) {
    std::vector<int32_t> magnitudes(extent.columns);
    for (size_t row = 0; row < extent.rows; ++row) {
        for (size_t column = 0; column < extent.columns; ++column) {
            magnitudes[column] += std::abs(values[row * extent.columns + column]);
        }
    }
    std::vector<uint32_t> ranked(extent.columns);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::stable_sort(ranked.begin(), ranked.end(),
                     [&](uint32_t a, uint32_t b) { return magnitudes[a] > magnitudes[b]; });

    std::vector<uint32_t> group_of_column(extent.columns);
    for (size_t rank = 0; rank < ranked.size(); ++rank) {
        group_of_column[ranked[rank]] = rank / kGroupSize;
    }
    return group_of_column;
}

// Returns the matrix with its columns regrouped by scale, and writes each column's group to `header`.
std::vector<int16_t> sort_by_scale(const int16_t *values, Extent extent, BitWriter &header) {
    const std::vector<uint32_t> group_of_column = group_columns_by_scale(values, extent);
    for (const uint32_t group : group_of_column) {
        header.bits(group, group_index_bits(extent.columns));
    }
    const std::vector<uint32_t> order = column_order(group_of_column);
    std::vector<int16_t> sorted(extent.rows * extent.columns);
    for (size_t row_start = 0; row_start < sorted.size(); row_start += extent.columns) {
        for (size_t column = 0; column < extent.columns; ++column) {
            sorted[row_start + column] = values[row_start + order[column]];
        }
    }
    return sorted;
}

// Gives the Exp-Golomb order that codes these offsets in the fewest bits.
int choose_offset_order(const std::vector<int> &offsets) {
    std::array<int, kMaxOffsetOrder + 1> bits{};
    for (int order = 0; order <= kMaxOffsetOrder; ++order) {
        for (const int offset : offsets) {
            bits[order] += BitWriter::golomb_length(zigzag(offset), order);
        }
    }
    return static_cast<int>(std::min_element(bits.begin(), bits.end()) - bits.begin());
}

void write_classes(BitWriter &header, const ScaleClasses &classes, int offset_order) {
    int previous = kInitialClass;
    for (const int scale_class : classes.group_classes) {
        header.golomb(zigzag(scale_class - previous), kClassDeltaOrder);
        previous = scale_class;
    }
    for (const int offset : classes.row_offsets) {
        header.golomb(zigzag(offset), offset_order);
    }
}

// Turns each of a group's symbols that lies outside the alphabet into an escape.
void write_escapes(int16_t *symbols, BitWriter &escapes) {
    for (size_t i = 0; i < kGroupSize; ++i) {
        const int high = symbols[i] - kZeroSymbol;
        if (std::abs(high) >= kMinEscapedMagnitude) {
            escapes.golomb(std::abs(high) - kMinEscapedMagnitude, kEscapeOrder);
            escapes.bits(high < 0 ? 1 : 0, 1);
            symbols[i] = kEscapeSymbol;
        }
    }
}

// Splits a group's values into symbols, `shift` bit planes and escapes, and moves `planes` past those it wrote.
void split_group(const int16_t *values, int shift, int16_t *symbols, uint16_t *&planes, BitWriter &escapes) {
    std::array<int16_t, kGroupSize> biased{};
    uint16_t max_symbol = 0; // A negative symbol counts as a huge one, so one test finds escapes of both signs.
#pragma GCC unroll 1
    for (size_t i = 0; i < kGroupSize; ++i) {
        biased[i] = static_cast<int16_t>(values[i] + rounding_bias(shift));
        symbols[i] = static_cast<int16_t>((biased[i] >> shift) + kZeroSymbol);
        max_symbol = std::max(max_symbol, static_cast<uint16_t>(symbols[i]));
    }

    // A multiplication by 2^i stands for a shift by i, which AVX2 lacks for 16-bit lanes.
    static constexpr std::array<uint16_t, kGroupSize> kLaneBit{1,   2,   4,    8,    16,   32,   64,    128,
                                                               256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    for (int bit = 0; bit < shift; ++bit) {
        uint16_t plane = 0;
#pragma GCC unroll 1
        for (size_t i = 0; i < kGroupSize; ++i) {
            plane |= static_cast<uint16_t>(((biased[i] >> bit) & 1) * kLaneBit[i]);
        }
        *planes++ = plane;
    }

    if (max_symbol >= kEscapeSymbol) {
        write_escapes(symbols, escapes);
    }
}

struct SplitValues {
    std::vector<int16_t> symbols;
    Bytes raw_bits; // all the planes, and then the escapes
};

// Splits the first `n_groups` groups of each row.
SplitValues split_values(const int16_t *values, Extent extent, size_t n_groups, const Bytes &contexts) {
    std::vector<int16_t> symbols(contexts.size() * kGroupSize);
    std::vector<uint16_t> planes(count_planes(contexts));
    BitWriter escapes;
    vectorized([&] {
        uint16_t *next_plane = planes.data();
        size_t index = 0;
        for (size_t row = 0; row < extent.rows; ++row) {
            for (size_t group = 0; group < n_groups; ++group) {
                split_group(values + row * extent.columns + group * kGroupSize, shift_of(contexts[index]),
                            &symbols[index * kGroupSize], next_plane, escapes);
                ++index;
            }
        }
    });
    Writer raw_bits;
    raw_bits.raw(planes);
    raw_bits.raw(escapes.finish());
    return {std::move(symbols), std::move(raw_bits.bytes)};
}

} // namespace

Bytes encode_residuals(const int16_t *values, Extent extent, bool sort_columns) {
    BitWriter header;
    std::vector<int16_t> sorted;
    if (sort_columns) {
        sorted = sort_by_scale(values, extent, header);
        values = sorted.data();
    }

    const ScaleClasses classes = fit_classes(values, extent);
    const size_t n_coded_groups = classes.group_classes.size();
    Writer out;
    out.varint(n_coded_groups);
    if (n_coded_groups == 0) {
        return std::move(out.bytes);
    }
    const int offset_order = choose_offset_order(classes.row_offsets);
    write_classes(header, classes, offset_order);

    const Bytes contexts = contexts_of(classes);
    const SplitValues split = split_values(values, extent, n_coded_groups, contexts);
    const size_t tail = fit_tail(split.symbols, contexts);
    const rans::Model model{tables_for(tail), contexts.data(), contexts.size()};

    const int sorted_flag = sort_columns ? kSortedFlag : 0;
    out.put(static_cast<uint8_t>(tail | sorted_flag | (offset_order << kOffsetOrderShift)));
    out.block(header.finish());
    out.raw(rans::encode(model, split.symbols.data(), split.raw_bits));
    return std::move(out.bytes);
}

} // namespace kvseq::entropy
