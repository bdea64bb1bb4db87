// The encoder's side of a stage's basis: from cache values to the space where squared error is KL.
#pragma once

#include "codec/common/profile.h"

namespace kvseq::codec {

class Weighing {
  public:
    // Inverts the basis as it is stored, so that its rounding to 8 bits adds no error.
    Weighing(const StageModel &model, const Slice &slice);

    // Overwrites `values`.
    void apply(Rows<float> values, size_t count, Rows<float> out) const;

  private:
    const float *mean_;
    Slice slice_;
    std::vector<std::vector<float>> inverses_; // transposed
};

} // namespace kvseq::codec
