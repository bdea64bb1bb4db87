// What the encoder and the decoder of residuals agree on. docs/format.md fixes all of it, under "Residuals".
//
// A value is split at its context's shift. The high part is a rANS symbol. The low bits are nearly uniform, and are
// stored raw as bit planes: one 16-bit word for each bit of a group's 16 values. A high part that has no symbol is
// an escape, whose magnitude and sign follow all the planes.
#pragma once

#include "entropy/tables.h"

namespace kvseq::entropy {

// The byte of flags holds the tail in bits 0-1, whether the columns are sorted in bit 2, and from bit 3 the
// Exp-Golomb order of the rows' offsets.
constexpr int kTailMask = 0b11;
constexpr int kSortedFlag = 0b100;
constexpr int kOffsetOrderShift = 3;
constexpr int kMaxOffsetOrder = 4;

// A group's class is stored as its difference from the class before, in Exp-Golomb of this order.
constexpr int kClassDeltaOrder = 1;
constexpr int kInitialClass = 16;

// An escape stores how far its magnitude is above the smallest that needs one, in Exp-Golomb of this order.
constexpr int kEscapeOrder = 1;
constexpr int kMinEscapedMagnitude = kZeroSymbol + 1;

// The scale of every group of values: its columns' class plus its row's offset.
struct ScaleClasses {
    std::vector<int> group_classes; // up to the last group of columns that is not all zero
    std::vector<int> row_offsets;
};

// Gives the index of the table for each coded group, row by row.
Bytes contexts_of(const ScaleClasses &classes);

// How many bit planes the groups with these contexts have together.
size_t count_planes(const Bytes &contexts);

// How many bits name the group that a sorted column goes to.
inline int group_index_bits(size_t n_columns) { return bit_width(n_columns / rans::kGroupSize - 1); }

// Gives the column that each coded column stands for. Within a group, the columns keep their own order.
// Throws KVSEQ_ERR_FORMAT unless each group gets exactly rans::kGroupSize columns.
std::vector<uint32_t> column_order(const std::vector<uint32_t> &group_of_column);

} // namespace kvseq::entropy
