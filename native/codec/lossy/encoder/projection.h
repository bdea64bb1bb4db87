// Finds a vector's coordinates on a stage's principal axes. A profile stores only the way back, which a decoder takes.
#pragma once

#include "codec/lossy/reconstructor.h"

#include <vector>

namespace kvseq::codec::lossy {

class AxisProjection {
  public:
    // The model must outlive this object.
    explicit AxisProjection(const StageModel &model);

    // Sets `n_rows` rows of `coordinates`. It uses `vectors` and `rounded` as scratch.
    void apply(Rows<float> vectors, size_t n_rows, Rows<float> coordinates, RowsI16 &rounded) const;

  private:
    void add_coordinates(Rows<const float> vectors, size_t n_rows, size_t n_axes, Rows<float> coordinates,
                         RowsI16 &rounded) const;
    void subtract_along_axes(Rows<const float> coordinates, size_t n_rows, size_t n_axes, Rows<float> vectors,
                             RowsI16 &rounded) const;

    const StageModel &model_;
    std::vector<int8_t> transposed_axes_;
};

} // namespace kvseq::codec::lossy
