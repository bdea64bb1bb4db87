#include "engine/state_format.h"

#include <algorithm>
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

// The share of signs that may be opposite. Rounding flips a few in a hundred, and another basis or order flips half.
constexpr double kSignTolerance = 0.12;

bool signs_match(const std::string &own, const std::string &other) {
    if (own.size() != other.size()) {
        return false;
    }
    size_t n_compared = 0;
    size_t n_opposite = 0;
    for (size_t i = 0; i < own.size(); ++i) {
        if (own[i] == '0' || other[i] == '0') {
            continue;
        }
        ++n_compared;
        if (own[i] != other[i]) {
            ++n_opposite;
        }
    }
    return static_cast<double>(n_opposite) <= kSignTolerance * static_cast<double>(n_compared);
}

bool all_signs_match(const Json &own, const Json &other) {
    const auto parts = own.items();
    return own.size() == other.size() && std::all_of(parts.begin(), parts.end(), [&](const auto &part) {
               return signs_match(part.value(), other.value(part.key(), ""));
           });
}

} // namespace

bool fingerprints_match(const Json &own, const Json &other) {
    if (own.value("shape", "") != other.value("shape", "") ||
        !samples_match(own.value("cache", Json()), other.value("cache", Json()))) {
        return false;
    }
    // Equal logits vouch for the remainder of the state only between builds that give it the same meaning.
    if (own.contains("logits") && other.contains("logits")) {
        return samples_match(own["logits"], other["logits"]);
    }
    return all_signs_match(own.value("signs", Json::object()), other.value("signs", Json::object()));
}

} // namespace kvseq
