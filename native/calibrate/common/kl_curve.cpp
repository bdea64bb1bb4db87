#include "calibrate/common/kl_curve.h"

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {
namespace {

// Squared error grows as the square of the step, and KL usually a little faster. The fit is drawn towards that power,
// which decides it when the samples have much the same step.
constexpr double kPriorPower = 2.2;
constexpr double kPriorWeight = 0.3;
constexpr double kMinPower = 1;
constexpr double kMaxPower = 3;

// Noise can put a sample below the floor, and its excess must still have a logarithm.
constexpr double kMinRelativeExcess = 0.02;
constexpr double kMinAbsoluteExcess = 1e-7;

} // namespace

KlCurve KlCurve::fit(const std::vector<KlSample> &samples, double floor) {
    // This is weighted least squares for the line y = log(gain) + power * x, where x = log(step) and y = log(excess).
    double sum_weights = 0;
    double sum_x = 0;
    double sum_y = 0;
    double sum_xx = 0;
    double sum_xy = 0;
    for (const KlSample &sample : samples) {
        const double excess = std::max(sample.kl - floor, kMinRelativeExcess * floor + kMinAbsoluteExcess);
        // Near the floor the excess is mostly noise, so a sample there counts for little.
        const double weight = std::pow(excess / (excess + floor), 2);
        const double x = std::log(sample.step);
        const double y = std::log(excess);
        sum_weights += weight;
        sum_x += weight * x;
        sum_y += weight * y;
        sum_xx += weight * x * x;
        sum_xy += weight * x * y;
    }
    const double centred_xy = sum_xy - sum_x * sum_y / sum_weights;
    const double centred_xx = sum_xx - sum_x * sum_x / sum_weights;
    const double slope = (centred_xy + kPriorWeight * kPriorPower) / (centred_xx + kPriorWeight);

    KlCurve curve;
    curve.floor = floor;
    curve.power = std::clamp(slope, kMinPower, kMaxPower);
    curve.gain = std::exp((sum_y - curve.power * sum_x) / sum_weights);
    return curve;
}

double KlCurve::step_for_excess(double excess) const { return std::pow(std::max(excess, 0.0) / gain, 1 / power); }

} // namespace kvseq::calibrate
