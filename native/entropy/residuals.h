// Entropy-codes a matrix of small signed integers: tokens by axes.
//
// Every 16 columns have a scale class and every row an offset, both sent first. Their sum picks one
// of a fixed family of tables. So decoding depends on the stored integers alone: no profile, no
// earlier chunk and no floating point.
#pragma once

#include "entropy/rans/rans.h"

namespace kvseq::entropy {

constexpr int kLargestResidual = 16383;

// Rows are contiguous, and `columns` is a multiple of 16.
struct Extent {
    size_t rows = 0, columns = 0;
};

// `sort_columns` pays when neighbouring columns differ in scale.
Bytes encode_residuals(const int16_t *values, Extent extent, bool sort_columns = false);

// Fills all of `values`, and returns a multiple of 16 from which on every column is zero.
size_t decode_residuals(View coded, Extent extent, int16_t *values);

// A coded matrix, as far as rANS sees it.
struct ResidualStream {
    const rans::Table *tables = nullptr;
    Bytes contexts;
    std::vector<uint32_t> order; // the column that each coded one stands for; empty if unsorted
    size_t n_live = 0;           // groups of columns that are coded
    View stream;

    ResidualStream(View coded, Extent extent);
    rans::Model model() const { return {tables, contexts.data(), contexts.size()}; }
};

} // namespace kvseq::entropy
