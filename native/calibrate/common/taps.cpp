#include "calibrate/common/taps.h"

#include "kernels/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kvseq::calibrate {
namespace {

using codec::kMatchKinds;
using codec::kTaps;
using codec::kTapUnit;
using codec::lossy::TapTable;

// In the first layer, K and V depend on the token alone, so a match predicts them exactly.
constexpr TapTable kFirstLayerGuess{{{0, 0, 0, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}}};
constexpr TapTable kLaterLayerGuess{{{6, 24, 0, 0}, {4, 12, 8, 22}, {3, 8, 24, 16}, {2, 4, 36, 10}, {2, 2, 44, 8}}};

// The fit is a ridge regression towards the guess, which is all there is to go on for an axis that is nearly always
// zero. The penalty has a fixed part, and one that is relative to the inputs' energy.
constexpr float kFixedTapPenalty = 8;
constexpr float kRelativeTapPenalty = 2e-3F;

void add_products(const float *a, const float *b, float weight, float *sums, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        sums[i] += weight * a[i] * b[i];
    }
}

// Rounds coefficients to multiples of kTapUnit. They are first scaled so that their magnitudes add up to at most 1,
// because then no error can grow along the sequence. Rounding the running sum, and not each one, keeps that bound.
std::array<int8_t, kTaps> quantize_taps(const std::vector<float> &taps) {
    float total_magnitude = 0;
    for (const float tap : taps) {
        total_magnitude += std::abs(tap);
    }
    std::array<int8_t, kTaps> quantized{};
    float running_sum = 0;
    for (size_t i = 0; i < kTaps; ++i) {
        const float rounded_before = std::round(running_sum);
        running_sum += std::abs(taps[i]) / std::max(total_magnitude, 1.0F) / kTapUnit;
        quantized[i] = static_cast<int8_t>(std::copysign(std::round(running_sum) - rounded_before, taps[i]));
    }
    return quantized;
}

} // namespace

TapFitter::TapFitter(size_t width, bool is_first_layer)
    : width_(width), input_products_(kMatchKinds * kTaps * kTaps, width), target_products_(kMatchKinds * kTaps, width) {
    const TapTable &guess = is_first_layer ? kFirstLayerGuess : kLaterLayerGuess;
    for (const auto &taps_of_kind : guess) {
        for (const int8_t tap : taps_of_kind) {
            initial_.insert(initial_.end(), width, tap);
        }
    }
}

void TapFitter::observe(const codec::lossy::TokenMatches &matches, Rows<uint16_t> history, Rows<const float> targets,
                        const float *weights) {
    // Replaying the predictor over the history gives the inputs that a decoder would have.
    Matrix token_means(matches.n_token_indices, width_);
    codec::lossy::SequencePredictor predictor(matches, history, token_means.rows(), width_);
    std::vector<float> reconstruction(width_);
    for (size_t row = matches.n_sinks; row < matches.rows.size(); ++row) {
        const std::array<const float *, kTaps> inputs = predictor.inputs(row);
        for (size_t i = 0; i < kTaps; ++i) {
            const size_t equation = matches.rows[row].kind * kTaps + i;
            for (size_t j = i; j < kTaps; ++j) {
                add_products(inputs[i], inputs[j], weights[row], input_products_[equation * kTaps + j], width_);
            }
            add_products(inputs[i], targets[row], weights[row], target_products_[equation], width_);
        }
        kernels::f16_to_f32(history[row], reconstruction.data(), width_);
        predictor.push(row, reconstruction.data());
    }
}

Matrix TapFitter::solve_axis(size_t kind, size_t axis) const {
    Matrix left(kTaps, kTaps);
    for (size_t i = 0; i < kTaps; ++i) {
        for (size_t j = i; j < kTaps; ++j) {
            left[i][j] = input_products_[(kind * kTaps + i) * kTaps + j][axis];
            left[j][i] = left[i][j];
        }
    }
    const float penalty = kFixedTapPenalty + kRelativeTapPenalty * left.mean_diagonal();
    left.add_to_diagonal(penalty);

    Matrix right(kTaps, 1);
    for (size_t i = 0; i < kTaps; ++i) {
        const auto guess = static_cast<float>(initial_[tap_index(kind, i, axis)]);
        right[i][0] = target_products_[kind * kTaps + i][axis] + penalty * kTapUnit * guess;
    }
    return solve(left, right);
}

std::vector<int8_t> TapFitter::fit() const {
    std::vector<int8_t> taps(initial_.size());
    for (size_t kind = 0; kind < kMatchKinds; ++kind) {
        for (size_t axis = 0; axis < width_; ++axis) {
            const std::array<int8_t, kTaps> quantized = quantize_taps(solve_axis(kind, axis).values);
            for (size_t i = 0; i < kTaps; ++i) {
                taps[tap_index(kind, i, axis)] = quantized[i];
            }
        }
    }
    return taps;
}

} // namespace kvseq::calibrate
