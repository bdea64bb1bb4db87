// The sensitivity transform takes a stage's vectors to the space that is coded, where squared error approximates KL.
// A profile stores the way back, as StageModel::mean, StageModel::basis and StageModel::order. This inverts them.
//
// Frozen: a decoder applies it to an expected KV, so it is part of the stored format.
#pragma once

#include "base/rows.h"
#include "codec/common/geometry.h"
#include "codec/common/profile.h"

#include <vector>

namespace kvseq::codec::lossy {

class SensitivityTransform {
  public:
    // Inverts the basis as it is stored, so that its rounding to 8 bits adds no error.
    SensitivityTransform(const StageModel &model, const Slice &slice);

    // Transforms `count` rows, whose RoPE is undone. It uses `values` as scratch.
    void apply(Rows<float> values, size_t count, Rows<float> out) const;

  private:
    const float *mean_;
    Slice slice_;
    bool is_triangular_;
    std::vector<size_t> column_in_x_;          // for each group in the heads' order
    std::vector<std::vector<float>> inverses_; // for each part, the inverse of its basis, transposed
};

} // namespace kvseq::codec::lossy
