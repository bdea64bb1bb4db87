// The tables are part of the format, and every machine must compute the same ones. So this file uses only operations
// that IEEE 754 defines exactly, and their order must not change.
#include "entropy/tables.h"

#include <mutex>

namespace kvseq::entropy {
namespace {

// Student's t with 2 * power - 1 degrees of freedom.
struct StudentT {
    int power;
    double mean_magnitude;
};
constexpr std::array<StudentT, kTails> kDistributions{{{2, 1.10}, {4, 0.90}, {7, 0.85}, {16, 0.82}}};

// 2^(i / 4), written out because exp2() is not exact.
constexpr std::array<double, kClassesPerOctave> kQuarterOctaves{1.0, 1.1892, 1.4142, 1.6818};

// The tables assume a dead zone: a magnitude rounds up only once its fraction reaches 0.6.
constexpr double kRoundUpFraction = 0.6;
constexpr double kRoundUpDistance = 0.4; // from there to the next integer

// The escape's weight is the mass out to this multiple of where it starts, on both sides.
constexpr double kEscapeReach = 4;

// Integrates the density (1 + x^2 / (2 * power - 1))^-power by the midpoint rule.
double mass_between(const StudentT &distribution, double from, double to) {
    constexpr int kPoints = 16;
    const double width = (to - from) / kPoints;
    double sum = 0;
    for (int i = 0; i < kPoints; ++i) {
        const double x = from + (i + 0.5) * width;
        const double base = 1 + x * x / (2 * distribution.power - 1);
        double denominator = 1;
        for (int j = 0; j < distribution.power; ++j) {
            denominator *= base;
        }
        sum += width / denominator;
    }
    return sum;
}

// Gives the smallest input to the quantizer, in steps, that ends up as `symbol`.
double lower_edge(int symbol, int shift) {
    const int min_value = (symbol - kZeroSymbol) * (1 << shift) - rounding_bias(shift);
    return min_value > 0 ? min_value - kRoundUpDistance : min_value - kRoundUpFraction;
}

rans::Table make_table(const StudentT &distribution, int scale_class) {
    const int octave = scale_class / kClassesPerOctave;
    const double magnitude = kQuarterOctaves[scale_class % kClassesPerOctave] * (1 << octave) / (1 << kOctavesBelowOne);
    const double scale = magnitude / distribution.mean_magnitude;
    const auto edge = [&](int symbol) { return lower_edge(symbol, shift_of(scale_class)) / scale; };

    std::array<double, rans::kAlphabetSize> weights{};
    for (int symbol = 0; symbol < kEscapeSymbol; ++symbol) {
        weights[symbol] = mass_between(distribution, edge(symbol), edge(symbol + 1));
    }
    weights[kEscapeSymbol] = 2 * mass_between(distribution, edge(kEscapeSymbol), kEscapeReach * edge(kEscapeSymbol));
    return rans::Table(rans::normalize(weights));
}

} // namespace

const rans::Table *tables_for(size_t tail) {
    static std::array<std::once_flag, kTails> built;
    // The tables are never freed, because a save in the background may outlive main().
    static std::array<const std::vector<rans::Table> *, kTails> families;
    std::call_once(built.at(tail), [tail] {
        auto *family = new std::vector<rans::Table>;
        for (int scale_class = 0; scale_class < kClasses; ++scale_class) {
            family->push_back(make_table(kDistributions[tail], scale_class));
        }
        families[tail] = family;
    });
    return families[tail]->data();
}

} // namespace kvseq::entropy
