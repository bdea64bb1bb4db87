// Fits the coefficients of prediction along the sequence by least squares, for each axis and kind of match.
#pragma once

#include "calibrate/algebra/matrix.h"
#include "codec/lossy/sequence.h"

#include <vector>

namespace kvseq::calibrate {

// Coefficients are laid out as StageModel::taps is.
class TapFitter {
  public:
    TapFitter(size_t width, bool is_first_layer);

    // A guess at the coefficients, which is good enough to get the reconstructions that the fit needs.
    const std::vector<int8_t> &initial() const { return initial_; }

    // Adds one document's rows to the fit, each with its weight. `history` holds the reconstructions of its `targets`.
    void observe(const codec::lossy::TokenMatches &matches, Rows<uint16_t> history, Rows<const float> targets,
                 const float *weights);
    std::vector<int8_t> fit() const;

  private:
    // Where one axis's coefficient for an input lies.
    size_t tap_index(size_t kind, size_t input, size_t axis) const {
        return (kind * codec::kTaps + input) * width_ + axis;
    }
    // Returns the column of an axis's coefficients for one kind of match, before they are rounded.
    Matrix solve_axis(size_t kind, size_t axis) const;

    size_t width_;
    std::vector<int8_t> initial_;
    // The normal equations, with a column for each axis. Row (kind * kTaps + i) * kTaps + j of the first has the sums
    // of input i times input j, for j >= i. Row kind * kTaps + i of the second has those of input i times the target.
    Matrix input_products_;
    Matrix target_products_;
};

} // namespace kvseq::calibrate
