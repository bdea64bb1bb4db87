// Fits the coefficients of prediction along the sequence, for each axis and kind of match.
#pragma once

#include "calibrate/matrix.h"
#include "codec/lossy_v1/sequence.h"

namespace kvseq::calibrate {

class TapFitter {
  public:
    TapFitter(size_t width, bool first_layer);

    // A guess, which is good enough to get the reconstructions that the fit needs.
    const std::vector<int8_t> &initial() const { return initial_; }

    // `history` holds one document's reconstructions of the `wanted` values.
    void observe(const codec::Links &links, Rows<uint16_t> history, Rows<const float> wanted);
    std::vector<int8_t> fit() const;

  private:
    // Sums, by axis, of input i times input j; j = kTaps is the wanted value.
    float *sums(size_t kind, size_t i, size_t j) { return sums_[(kind * codec::kTaps + i) * (codec::kTaps + 1) + j]; }

    size_t width_;
    std::vector<int8_t> initial_;
    Matrix sums_;
};

} // namespace kvseq::calibrate
