// The encoder's choice of scale classes for a matrix of residuals.
#pragma once

#include "entropy/residuals.h"

namespace kvseq::entropy {

constexpr int kLeastOffset = -32, kMostOffset = 15;

struct Classes {
    std::vector<int> groups; // up to the last group of columns that is not all zero
    std::vector<int> rows;   // offsets
};

Classes fit_classes(const int16_t *values, Extent extent);

// The tail weight that codes these symbols shortest.
size_t fit_tail(const std::vector<int16_t> &symbols, const Bytes &contexts);

} // namespace kvseq::entropy
