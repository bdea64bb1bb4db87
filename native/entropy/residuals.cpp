#include "entropy/residuals.h"

#include "base/cpu.h"
#include "entropy/scale_classes.h"
#include "entropy/tables.h"

#include <algorithm>
#include <numeric>

namespace kvseq::entropy {
namespace {

using rans::kGroup;

using Lanes = uint16_t __attribute__((vector_size(2 * kGroup)));
using Words = uint64_t __attribute__((vector_size(2 * kGroup)));

constexpr int kEscapeOrder = 1;
constexpr int kMostRowOrder = 4;

constexpr int half_of(int shift) { return 1 << shift >> 1; }

Bytes contexts_of(const Classes &classes) {
    Bytes contexts(classes.rows.size() * classes.groups.size());
    const std::vector<int8_t> groups(classes.groups.begin(), classes.groups.end());
    uint8_t *out = contexts.data();
    for (const int offset : classes.rows) {
        for (const int8_t group : groups) {
            *out++ = static_cast<uint8_t>(std::clamp(group + offset, 0, kClasses - 1));
        }
    }
    return contexts;
}

// The group that each column goes to, when they are ranked by falling scale.
std::vector<uint32_t> rank_columns(const int16_t *values, Extent extent) {
    std::vector<int32_t> sums(extent.columns);
    for (size_t row = 0; row < extent.rows; ++row) {
        for (size_t c = 0; c < extent.columns; ++c) {
            sums[c] += std::abs(values[row * extent.columns + c]);
        }
    }
    std::vector<uint32_t> ranked(extent.columns), group_of(extent.columns);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::stable_sort(ranked.begin(), ranked.end(), [&](uint32_t a, uint32_t b) { return sums[a] > sums[b]; });
    for (size_t rank = 0; rank < ranked.size(); ++rank) {
        group_of[ranked[rank]] = rank / kGroup;
    }
    return group_of;
}

// Within a group, columns keep their own order.
std::vector<uint32_t> order_of(const std::vector<uint32_t> &group_of) {
    std::vector<uint32_t> order(group_of.size()), filled(group_of.size() / kGroup);
    for (size_t c = 0; c < group_of.size(); ++c) {
        const uint32_t group = group_of[c];
        require_sound(group < filled.size() && filled[group] < kGroup, "columns are sorted into too few groups");
        order[group * kGroup + filled[group]++] = c;
    }
    return order;
}

int best_row_order(const std::vector<int> &offsets) {
    std::array<int, kMostRowOrder + 1> cost{};
    for (int order = 0; order <= kMostRowOrder; ++order) {
        for (const int offset : offsets) {
            cost[order] += BitWriter::golomb_length(zigzag(offset), order);
        }
    }
    return static_cast<int>(std::min_element(cost.begin(), cost.end()) - cost.begin());
}

void split_group(const int16_t *values, int shift, int16_t *symbols, uint16_t *&planes, BitWriter &escapes) {
    std::array<int16_t, kGroup> biased{};
    uint16_t largest = 0;
#pragma GCC unroll 1
    for (size_t i = 0; i < kGroup; ++i) {
        biased[i] = static_cast<int16_t>(values[i] + half_of(shift));
        symbols[i] = static_cast<int16_t>((biased[i] >> shift) + kZeroSymbol);
        largest = std::max(largest, static_cast<uint16_t>(symbols[i]));
    }
    for (int bit = 0; bit < shift; ++bit) {
        static constexpr std::array<uint16_t, kGroup> kPlace{1,   2,   4,    8,    16,   32,   64,    128,
                                                             256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
        uint16_t plane = 0;
#pragma GCC unroll 1
        for (size_t i = 0; i < kGroup; ++i) {
            plane |= static_cast<uint16_t>((biased[i] >> bit & 1) * kPlace[i]);
        }
        *planes++ = plane;
    }
    for (size_t i = 0; largest >= kEscapeSymbol && i < kGroup; ++i) {
        if (const int high = symbols[i] - kZeroSymbol; std::abs(high) > kZeroSymbol) {
            escapes.golomb(std::abs(high) - kZeroSymbol - 1, kEscapeOrder);
            escapes.bits(high < 0, 1);
            symbols[i] = kEscapeSymbol;
        }
    }
}

void join_group(const int16_t *symbols, int shift, const uint8_t *&planes, BitReader &escapes, int16_t *values) {
    constexpr Lanes kToTop{32768, 16384, 8192, 4096, 2048, 1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1};
    Lanes high;
    std::memcpy(&high, symbols, sizeof high);
    const auto escaped = reinterpret_cast<Words>((high + 1) & 16);
    high -= kZeroSymbol;
    if (__builtin_expect((escaped[0] | escaped[1] | escaped[2] | escaped[3]) != 0, 0)) {
        for (size_t i = 0; i < kGroup; ++i) {
            int value = symbols[i] - kZeroSymbol;
            if (symbols[i] == kEscapeSymbol) {
                value += static_cast<int>(escapes.golomb(kEscapeOrder));
                value = escapes.bits(1) ? -value : value;
            }
            values[i] = static_cast<int16_t>(value);
        }
        std::memcpy(&high, values, sizeof high);
    }
    for (int bit = shift; bit-- > 0;) {
        high = high + high + (kToTop * load<uint16_t>(planes + ptrdiff_t{2} * bit) >> 15);
    }
    planes += ptrdiff_t{2} * shift;
    high -= static_cast<uint16_t>(half_of(shift));
    std::memcpy(values, &high, sizeof high);
}

size_t count_planes(const Bytes &contexts) {
    size_t count = 0;
    for (const uint8_t context : contexts) {
        count += shift_of(context);
    }
    return count;
}

} // namespace

Bytes encode_residuals(const int16_t *values, Extent extent, bool sort_columns) {
    BitWriter side;
    std::vector<int16_t> sorted;
    if (sort_columns) {
        const std::vector<uint32_t> group_of = rank_columns(values, extent), order = order_of(group_of);
        for (const uint32_t group : group_of) {
            side.bits(group, bit_width(extent.columns / kGroup - 1));
        }
        sorted.resize(extent.rows * extent.columns);
        for (size_t at = 0; at < sorted.size(); at += extent.columns) {
            for (size_t c = 0; c < extent.columns; ++c) {
                sorted[at + c] = values[at + order[c]];
            }
        }
        values = sorted.data();
    }
    const Classes classes = fit_classes(values, extent);
    const size_t n_live = classes.groups.size();
    Writer out;
    out.varint(n_live);
    if (n_live == 0) {
        return std::move(out.bytes);
    }

    int previous = kClasses / 4;
    for (const int scale_class : classes.groups) {
        side.golomb(zigzag(scale_class - std::exchange(previous, scale_class)), 1);
    }
    const int row_order = best_row_order(classes.rows);
    for (const int offset : classes.rows) {
        side.golomb(zigzag(offset), row_order);
    }

    const Bytes contexts = contexts_of(classes);
    std::vector<int16_t> symbols(contexts.size() * kGroup);
    std::vector<uint16_t> planes(count_planes(contexts));
    BitWriter escapes;
    vectorized([&] {
        uint16_t *plane = planes.data();
        for (size_t row = 0, at = 0; row < extent.rows; ++row) {
            for (size_t group = 0; group < n_live; ++group, ++at) {
                split_group(values + row * extent.columns + group * kGroup, shift_of(contexts[at]),
                            &symbols[at * kGroup], plane, escapes);
            }
        }
    });
    Writer extra;
    extra.raw(planes);
    extra.raw(escapes.finish());

    const size_t tail = fit_tail(symbols, contexts);
    out.put(static_cast<uint8_t>(tail | sort_columns << 2 | row_order << 3));
    out.block(side.finish());
    out.raw(rans::encode({tables_for(tail), contexts.data(), contexts.size()}, symbols.data(), extra.bytes));
    return std::move(out.bytes);
}

ResidualStream::ResidualStream(View coded, Extent extent) {
    Reader in(coded);
    n_live = in.varint(extent.columns / kGroup);
    if (n_live == 0) {
        return;
    }
    const auto flags = in.get<uint8_t>();
    const int row_order = flags >> 3;
    require_sound(row_order <= kMostRowOrder, "unknown residual flags");
    tables = tables_for(flags & 3);
    BitReader side(in.block());
    if (flags & 4) {
        std::vector<uint32_t> group_of(extent.columns);
        for (uint32_t &group : group_of) {
            group = side.bits(bit_width(extent.columns / kGroup - 1));
        }
        order = order_of(group_of);
    }
    Classes classes{std::vector<int>(n_live), std::vector<int>(extent.rows)};
    int previous = kClasses / 4;
    for (int &scale_class : classes.groups) {
        scale_class = previous += unzigzag(side.golomb(1));
        require_sound(scale_class >= 0 && scale_class < kClasses, "a scale class is out of range");
    }
    for (int &offset : classes.rows) {
        offset = unzigzag(side.golomb(row_order));
    }
    side.finish();
    contexts = contexts_of(classes);
    stream = in.rest();
}

size_t decode_residuals(View coded, Extent extent, int16_t *values) {
    const ResidualStream parsed(coded, extent);
    const size_t live = parsed.n_live * kGroup;
    if (live == 0) {
        std::fill_n(values, extent.rows * extent.columns, 0);
        return 0;
    }
    // The symbols go to the end of `values`, and each row expands downwards into its place.
    const int16_t *symbols = values + extent.rows * (extent.columns - live);
    const Bytes extra = rans::decode(parsed.model(), parsed.stream, values + extent.rows * (extent.columns - live));
    Reader in(extra);
    const uint8_t *planes = in.take(count_planes(parsed.contexts), 2).data;
    BitReader escapes(in.rest());
    std::vector<int16_t> joined(extent.columns);
    vectorized([&] {
        const uint8_t *context = parsed.contexts.data();
        for (size_t row = 0; row < extent.rows; ++row) {
            for (size_t c = 0; c < live; c += kGroup) {
                join_group(symbols + row * live + c, shift_of(*context++), planes, escapes, &joined[c]);
            }
            int16_t *out = values + row * extent.columns;
            if (parsed.order.empty()) {
                std::copy(joined.begin(), joined.end(), out);
            }
            for (size_t c = 0; c < parsed.order.size(); ++c) {
                out[parsed.order[c]] = joined[c];
            }
        }
    });
    escapes.finish();
    return parsed.order.empty() ? live : extent.columns;
}

} // namespace kvseq::entropy
