// The encoder's choice of tables for a matrix of residuals. The choice is stored, so the format does not fix it.
#pragma once

#include "entropy/residual_format.h"
#include "entropy/residuals.h"

namespace kvseq::entropy {

// Gives the classes and offsets under which the matrix is expected to code shortest.
ScaleClasses fit_classes(const int16_t *values, Extent extent);

// Gives the tail under which these symbols code shortest. `contexts` has one entry for each group of them.
size_t fit_tail(const std::vector<int16_t> &symbols, const Bytes &contexts);

} // namespace kvseq::entropy
