#include "codec/lossy/encoder/importance.h"

#include "base/cpu.h"
#include "codec/lossy/encoder/ordered_sum.h"

#include <algorithm>

namespace kvseq::codec::lossy {
namespace {

constexpr float kBitsPerOctave = 1 << 23;
constexpr float kExponentBias = 127;

// Added to a group's energy, so that a group of zeros has a logarithm. It is far below what a step can resolve.
constexpr float kMinGroupEnergy = 1e-4F;
// Any token may turn out to be the one that is asked for. So each is credited with this much importance, and its step
// is at most four times that of a token of the mean.
constexpr float kMinImportance = 1.0F / 16;
// And no token is foreseen to be more than this many octaves from the mean.
constexpr float kMaxOctaves = 6;

} // namespace

float approximate_log2(float value) {
    return static_cast<float>(load<int32_t>(&value)) / kBitsPerOctave - kExponentBias;
}

float approximate_exp2(float exponent) {
    const auto bits = static_cast<int32_t>((exponent + kExponentBias) * kBitsPerOctave);
    return load<float>(&bits);
}

float log_energy(const float *group) {
    return approximate_log2(kMinGroupEnergy + ordered_sum(kOrderGroup, [&](size_t c) { return group[c] * group[c]; }));
}

float importance_from(float octaves) {
    return kMinImportance + approximate_exp2(octaves < kMaxOctaves ? std::max(octaves, -kMaxOctaves) : kMaxOctaves);
}

float ImportanceModel::predict(const float *x) const {
    float octaves = weights_[n_features_];
    vectorized([&] {
        octaves += ordered_sum(width_, [&](size_t c) { return weights_[c] * x[c]; });
        for (size_t group = 0; group < width_ / kOrderGroup; ++group) {
            octaves += weights_[width_ + group] * log_energy(x + group * kOrderGroup);
        }
    });
    return importance_from(octaves);
}

} // namespace kvseq::codec::lossy
