#include "engine/state_format.h"

#include <cmath>

namespace kvseq {
namespace {

// The relative RMS error that is allowed. It must pass flash attention on against off, which round differently
// throughout.
constexpr double kFingerprintTolerance = 0.08;

bool samples_match(const Json &own, const Json &other) {
    if (!other.is_array() || own.size() != other.size()) {
        return false;
    }
    double squared_error = 0;
    double squared_norm = 0;
    for (size_t i = 0; i < own.size(); ++i) {
        squared_error += std::pow(own[i].get<double>() - other[i].get<double>(), 2);
        squared_norm += std::pow(own[i].get<double>(), 2);
    }
    return squared_error <= kFingerprintTolerance * kFingerprintTolerance * squared_norm;
}

} // namespace

bool fingerprints_match(const Json &own, const Json &other) {
    return own.value("shape", "") == other.value("shape", "") &&
           samples_match(own.value("logits", Json()), other.value("logits", Json())) &&
           samples_match(own.value("cache", Json()), other.value("cache", Json()));
}

} // namespace kvseq
