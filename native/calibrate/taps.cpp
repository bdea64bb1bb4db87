#include "calibrate/taps.h"

#include <cmath>

namespace kvseq::calibrate {
namespace {

using codec::kMatchKinds;
using codec::kTaps;

using Taps = std::array<std::array<int8_t, kTaps>, kMatchKinds>;
constexpr Taps kFirstLayer{{{0, 0, 0, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}}};
constexpr Taps kLater{{{6, 24, 0, 0}, {4, 12, 8, 22}, {3, 8, 24, 16}, {2, 4, 36, 10}, {2, 2, 44, 8}}};

// How strongly the fit leans to the guess: all there is to go on for an axis that is nearly always zero.
constexpr float kPrior = 8;

} // namespace

TapFitter::TapFitter(size_t width, bool first_layer) : width_(width), sums_(kMatchKinds * kTaps * (kTaps + 1), width) {
    for (const auto &kind : first_layer ? kFirstLayer : kLater) {
        for (const int8_t tap : kind) {
            initial_.insert(initial_.end(), width, tap);
        }
    }
}

void TapFitter::observe(const codec::Links &links, Rows<uint16_t> history, Rows<const float> wanted) {
    Matrix slots(links.n_slots, width_);
    codec::SequenceWalker walker(links, history, slots.rows(), width_);
    std::vector<float> values(width_);
    for (size_t row = links.n_sinks; row < links.rows.size(); ++row) {
        const auto inputs = walker.inputs(row);
        for (size_t i = 0; i < kTaps; ++i) {
            for (size_t j = i; j <= kTaps; ++j) {
                float *sum = sums(links.rows[row].kind, i, j);
                const float *other = j < kTaps ? inputs[j] : wanted[row];
                for (size_t c = 0; c < width_; ++c) {
                    sum[c] += inputs[i][c] * other[c];
                }
            }
        }
        kernels::f16_to_f32(history[row], values.data(), width_);
        walker.push(row, values.data());
    }
}

std::vector<int8_t> TapFitter::fit() const {
    std::vector<int8_t> taps(initial_.size());
    for (size_t kind = 0; kind < kMatchKinds; ++kind) {
        for (size_t c = 0; c < width_; ++c) {
            const auto sum = [&](size_t i, size_t j) { return sums_[(kind * kTaps + i) * (kTaps + 1) + j][c]; };
            const auto place = [&](size_t i) { return (kind * kTaps + i) * width_ + c; };
            Matrix inputs(kTaps, kTaps), wanted(kTaps, 1);
            for (size_t i = 0; i < kTaps; ++i) {
                for (size_t j = 0; j < kTaps; ++j) {
                    inputs[i][j] = sum(std::min(i, j), std::max(i, j));
                }
            }
            const float prior = kPrior + 2e-3F * inputs.mean_diagonal();
            inputs.add_to_diagonal(prior);
            for (size_t i = 0; i < kTaps; ++i) {
                wanted[i][0] = sum(i, kTaps) + prior * codec::kTapUnit * static_cast<float>(initial_[place(i)]);
            }
            const Matrix solved = solve(inputs, wanted);

            // With an absolute sum within 1, no error can grow along the sequence.
            float size = 0, running = 0;
            for (const float tap : solved.values) {
                size += std::abs(tap);
            }
            for (size_t i = 0; i < kTaps; ++i) { // rounding the running sum keeps that bound
                const float before = std::round(running);
                running += std::abs(solved[i][0]) / std::max(size, 1.0F) / codec::kTapUnit;
                taps[place(i)] = static_cast<int8_t>(std::copysign(std::round(running) - before, solved[i][0]));
            }
        }
    }
    return taps;
}

} // namespace kvseq::calibrate
