// How KL divergence grows with the quantizer's step: KL = floor + gain * step ^ power.
#pragma once

#include <vector>

namespace kvseq::calibrate {

struct KlSample {
    double step = 0;
    double kl = 0;
};

struct KlCurve {
    double floor = 0; // the KL that rounding in the model's own arithmetic causes, however small the step
    double gain = 0;
    double power = 0;

    // Fits the gain and the power. Each sample is noisy, so all are used at once, but one is enough.
    static KlCurve fit(const std::vector<KlSample> &samples, double floor);

    // Returns the step at which KL exceeds the floor by `excess`, or 0 if that is negative.
    double step_for_excess(double excess) const;
};

} // namespace kvseq::calibrate
