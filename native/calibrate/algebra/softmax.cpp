#include "calibrate/algebra/softmax.h"

#include "base/bytes.h"
#include "base/cpu.h"

#include <Eigen/Core>

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {
namespace {

double log_sum_exp(const float *logits, size_t count) {
    const float max_logit = logits[argmax(logits, count)];
    double sum = 0;
    for (size_t i = 0; i < count; ++i) {
        sum += std::exp(logits[i] - max_logit);
    }
    return max_logit + std::log(sum);
}

// exp(x) for x from -80 to 0, within 3 parts in a million. Unlike libm's, a loop of these vectorizes.
float exp_of_negative(float x) {
    constexpr float kLn2 = 0.69314718F;
    constexpr int32_t kExponentBias = 127;
    constexpr int kMantissaBits = 23;
    const auto octaves = static_cast<int32_t>(x * (1 / kLn2) - 0.5F);
    const float rest = x - static_cast<float>(octaves) * kLn2;
    const float series =
        1 + rest * (1 + rest * (1.0F / 2 + rest * (1.0F / 6 + rest * (1.0F / 24 + rest * (1.0F / 120)))));
    const int32_t power_bits = (octaves + kExponentBias) << kMantissaBits;
    return series * load<float>(&power_bits);
}

} // namespace

double softmax_weights(const float *logits, size_t count, float temperature, float *weights) {
    const float max_logit = logits[argmax(logits, count)];
    double sum = 0;
    for (size_t i = 0; i < count; ++i) {
        weights[i] = std::exp((logits[i] - max_logit) / temperature);
        sum += weights[i];
    }
    return sum;
}

void softmax(const float *logits, size_t count, float *probabilities) {
    const auto log_normalizer = static_cast<float>(log_sum_exp(logits, count));
    for (size_t i = 0; i < count; ++i) {
        probabilities[i] = std::exp(logits[i] - log_normalizer);
    }
}

void clamped_softmax(float *scores, size_t count, float other_score) {
    constexpr float kMinExponent = -24;
    auto array = Eigen::ArrayXf::Map(scores, static_cast<Eigen::Index>(count));
    const float max_score = std::max(array.maxCoeff(), other_score);
    vectorized([=] {
        for (size_t i = 0; i < count; ++i) {
            scores[i] = exp_of_negative(std::max(scores[i] - max_score, kMinExponent));
        }
    });
    array *= 1 / (array.sum() + std::exp(other_score - max_score));
}

double cross_entropy(const float *probabilities, const float *logits, size_t count) {
    const double log_normalizer = log_sum_exp(logits, count);
    double sum = 0;
    for (size_t i = 0; i < count; ++i) {
        // A token that cannot occur may have a logit of minus infinity.
        if (probabilities[i] > 0) {
            sum += probabilities[i] * (log_normalizer - logits[i]);
        }
    }
    return sum;
}

size_t argmax(const float *values, size_t count) { return std::max_element(values, values + count) - values; }

} // namespace kvseq::calibrate
