// Entropy-codes a matrix of small signed integers, with a row for each token and a column for each axis.
//
// Each group of 16 columns has a scale class and each row has an offset, and both are sent first. Their sum picks one
// of a fixed family of tables. So decoding depends on the stored integers alone: it needs no profile and no earlier
// chunk.
//
// residual_format.h, tables.cpp and residual_decoder.cpp are fixed by the format. residual_encoder.cpp and
// scale_classes.cpp make the encoder's free choices: the classes, the offsets, the tail and the order of the columns.
#pragma once

#include "entropy/rans/rans.h"

namespace kvseq::entropy {

// The largest magnitude that may be coded.
constexpr int kMaxResidual = 16383;

// The size of a matrix. Its rows are contiguous, and `columns` is a multiple of rans::kGroupSize.
struct Extent {
    size_t rows = 0;
    size_t columns = 0;
};

// `sort_columns` regroups the columns by their scale. It costs a few bits for each, and pays when neighbouring columns
// differ in scale.
Bytes encode_residuals(const int16_t *values, Extent extent, bool sort_columns = false);

// Fills all of `values`, and returns a multiple of rans::kGroupSize from which on every column is zero.
// Any bytes are safe to pass; damage may throw KVSEQ_ERR_FORMAT.
size_t decode_residuals(View coded, Extent extent, int16_t *values);

// A coded matrix whose header has been read, but whose rANS stream has not.
struct ResidualStream {
    // How many groups of columns are coded. The later groups are zero. If this is 0, the other members are empty.
    size_t n_coded_groups = 0;
    // The column that each coded column stands for. It is empty if the columns were not sorted.
    std::vector<uint32_t> order;
    // The tables, and the index of one for each coded group of each row.
    const rans::Table *tables = nullptr;
    Bytes contexts;
    View stream;

    // Points into `coded`. Throws KVSEQ_ERR_FORMAT.
    ResidualStream(View coded, Extent extent);

    rans::Model model() const { return {tables, contexts.data(), contexts.size()}; }
};

} // namespace kvseq::entropy
