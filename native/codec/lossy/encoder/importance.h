// A token's importance at a stage: how much KL an error there costs, as a multiple of the mean.
//
// Later tokens attend to few earlier ones, and which they will be shows in a token's own vector. So calibration fits a
// linear regression of the logarithm of importance, and the encoder gives each row a step to match.
#pragma once

#include "codec/common/profile.h"

namespace kvseq::codec::lossy {

// The last tokens of a prefix draw attention whatever they are. This is the shape of that extra importance, for a token
// with that many after it.
inline float recency(size_t n_after) {
    constexpr float kHalfDistance = 8;
    const float falloff = kHalfDistance / (kHalfDistance + static_cast<float>(n_after));
    return falloff * falloff;
}

// The base-2 logarithm of the energy in a group of kOrderGroup values.
float log_energy(const float *group);

// Turns the regression's result into an importance, within bounds. NaN gives the largest.
float importance_from(float octaves);

// Reads StageModel::importance. That holds a weight for each value of x, one for each group's log_energy(), the
// intercept, and the weight of recency().
class ImportanceModel {
  public:
    ImportanceModel(const StageModel &model, size_t width)
        : weights_(model.floats(StageModel::importance)), width_(width), n_features_(width + width / kOrderGroup) {}

    // The importance of a row that lies far behind. It is the same on every machine.
    float predict(const float *x) const;
    float recency_weight() const { return weights_[n_features_ + 1]; }

  private:
    const float *weights_;
    size_t width_;
    size_t n_features_;
};

// A float's bits are a piecewise linear logarithm, within 0.09 of the true one, which unlike libm's is the same on
// every machine. These two are each other's inverse.
float approximate_log2(float value);
float approximate_exp2(float exponent);

} // namespace kvseq::codec::lossy
