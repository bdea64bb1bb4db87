// Decodes residuals. The format fixes everything here.
#include "base/cpu.h"
#include "entropy/residual_format.h"
#include "entropy/residuals.h"

#include <algorithm>
#include <cstring>

namespace kvseq::entropy {
namespace {

using rans::kGroupSize;

// A group's values as one vector, and the same bits as four wide words.
using GroupVector = uint16_t __attribute__((vector_size(kGroupSize * sizeof(uint16_t))));
using GroupWords = uint64_t __attribute__((vector_size(kGroupSize * sizeof(uint16_t))));

std::vector<uint32_t> read_column_order(BitReader &header, size_t n_columns) {
    std::vector<uint32_t> group_of_column(n_columns);
    for (uint32_t &group : group_of_column) {
        group = header.bits(group_index_bits(n_columns));
    }
    return column_order(group_of_column);
}

ScaleClasses read_classes(BitReader &header, size_t n_groups, size_t n_rows, int offset_order) {
    ScaleClasses classes{std::vector<int>(n_groups), std::vector<int>(n_rows)};
    int previous = kInitialClass;
    for (int &scale_class : classes.group_classes) {
        scale_class = previous + unzigzag(header.golomb(kClassDeltaOrder));
        require_valid(scale_class >= 0 && scale_class < kClasses, "a scale class is out of range");
        previous = scale_class;
    }
    for (int &offset : classes.row_offsets) {
        offset = unzigzag(header.golomb(offset_order));
    }
    return classes;
}

// Gives the signed high part of each value, in a group that has escapes.
void resolve_escapes(const int16_t *symbols, BitReader &escapes, int16_t *high_parts) {
    for (size_t i = 0; i < kGroupSize; ++i) {
        int high = symbols[i] - kZeroSymbol;
        if (symbols[i] == kEscapeSymbol) {
            const int magnitude = kMinEscapedMagnitude + static_cast<int>(escapes.golomb(kEscapeOrder));
            const bool is_negative = escapes.bits(1) != 0;
            high = is_negative ? -magnitude : magnitude;
        }
        high_parts[i] = static_cast<int16_t>(high);
    }
}

// Rebuilds a group's values from its symbols, its `shift` bit planes and its escapes, and moves `planes` past them.
// The lanes are unsigned, and wrap around to the bits of the signed values.
void join_group(const int16_t *symbols, int shift, const uint8_t *&planes, BitReader &escapes, int16_t *values) {
    GroupVector group;
    std::memcpy(&group, symbols, sizeof group);

    // The escape is the last symbol, 15, so it alone has bit 4 set once one is added.
    const auto escaped = reinterpret_cast<GroupWords>((group + 1) & (kEscapeSymbol + 1));
    group -= kZeroSymbol;
    if (__builtin_expect((escaped[0] | escaped[1] | escaped[2] | escaped[3]) != 0, 0)) {
        resolve_escapes(symbols, escapes, values);
        std::memcpy(&group, values, sizeof group);
    }

    // Lane i wants bit i of a plane. AVX2 cannot shift 16-bit lanes by different amounts, so a multiplication by
    // 2^(15 - i) moves that bit to the top, from where one shift brings it down in every lane.
    constexpr GroupVector kBitToTop{32768, 16384, 8192, 4096, 2048, 1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1};
    for (int bit = shift; bit-- > 0;) {
        const auto plane = load<uint16_t>(planes + sizeof(uint16_t) * bit);
        group = group + group + ((kBitToTop * plane) >> 15);
    }
    planes += sizeof(uint16_t) * shift;

    group -= static_cast<uint16_t>(rounding_bias(shift));
    std::memcpy(values, &group, sizeof group);
}

// Copies a row from the order in which its columns are coded to their own order.
void store_row(const std::vector<int16_t> &coded_row, const std::vector<uint32_t> &order, int16_t *row) {
    if (order.empty()) {
        std::copy(coded_row.begin(), coded_row.end(), row);
        return;
    }
    for (size_t column = 0; column < order.size(); ++column) {
        row[order[column]] = coded_row[column];
    }
}

} // namespace

ResidualStream::ResidualStream(View coded, Extent extent) {
    Reader in(coded);
    n_coded_groups = in.varint(extent.columns / kGroupSize);
    if (n_coded_groups == 0) {
        return;
    }
    const auto flags = in.get<uint8_t>();
    const int offset_order = flags >> kOffsetOrderShift;
    require_valid(offset_order <= kMaxOffsetOrder, "unknown residual flags");
    tables = tables_for(flags & kTailMask);

    BitReader header(in.block());
    if ((flags & kSortedFlag) != 0) {
        order = read_column_order(header, extent.columns);
    }
    const ScaleClasses classes = read_classes(header, n_coded_groups, extent.rows, offset_order);
    header.finish();
    contexts = contexts_of(classes);
    stream = in.rest();
}

size_t decode_residuals(View coded, Extent extent, int16_t *values) {
    const ResidualStream parsed(coded, extent);
    const size_t n_coded_columns = parsed.n_coded_groups * kGroupSize;
    if (n_coded_columns == 0) {
        std::fill_n(values, extent.rows * extent.columns, 0);
        return 0;
    }

    // The symbols need no buffer of their own: they go to the end of `values`. Each row is at least as wide as its
    // symbols, so storing it never overwrites those of a later row.
    int16_t *symbols = values + extent.rows * (extent.columns - n_coded_columns);
    const Bytes raw_bits = rans::decode(parsed.model(), parsed.stream, symbols);
    Reader in(raw_bits);
    const uint8_t *planes = in.take(count_planes(parsed.contexts), sizeof(uint16_t)).data;
    BitReader escapes(in.rest());

    std::vector<int16_t> coded_row(extent.columns);
    vectorized([&] {
        const uint8_t *context = parsed.contexts.data();
        for (size_t row = 0; row < extent.rows; ++row) {
            const int16_t *row_symbols = symbols + row * n_coded_columns;
            for (size_t column = 0; column < n_coded_columns; column += kGroupSize) {
                join_group(row_symbols + column, shift_of(*context), planes, escapes, &coded_row[column]);
                ++context;
            }
            store_row(coded_row, parsed.order, values + row * extent.columns);
        }
    });
    escapes.finish();
    return parsed.order.empty() ? n_coded_columns : extent.columns;
}

} // namespace kvseq::entropy
