#include "entropy/tables.h"

#include <mutex>

namespace kvseq::entropy {
namespace {

// The tables are part of the format, so this uses only operations that IEEE 754 defines exactly.
struct Tail {
    int power;     // the density is (1 + x^2 / (2 power - 1)) ^ -power
    double spread; // its mean magnitude
};
constexpr std::array<Tail, kTails> kShapes{{{2, 1.10}, {4, 0.90}, {7, 0.85}, {16, 0.82}}};
constexpr std::array<double, 4> kQuarterOctaves{1.0, 1.1892, 1.4142, 1.6818};

double mass(const Tail &tail, double from, double to) {
    constexpr int kPoints = 16;
    const double width = (to - from) / kPoints;
    double sum = 0;
    for (int i = 0; i < kPoints; ++i) {
        const double x = from + (i + 0.5) * width, base = 1 + x * x / (2 * tail.power - 1);
        double denominator = 1;
        for (int j = 0; j < tail.power; ++j) {
            denominator *= base;
        }
        sum += width / denominator;
    }
    return sum;
}

rans::Table make_table(const Tail &tail, int scale_class) {
    const double scale = kQuarterOctaves[scale_class % 4] * (1 << scale_class / 4) / 16 / tail.spread;
    const int span = 1 << shift_of(scale_class), half = span / 2;
    // The least input that quantizes into `symbol`, in units of the scale.
    const auto edge = [&](int symbol) {
        const int value = (symbol - kZeroSymbol) * span - half;
        return (value > 0 ? value - 0.4 : value - 0.6) / scale;
    };
    std::array<double, rans::kSymbols> weights{};
    for (int symbol = 0; symbol < kEscapeSymbol; ++symbol) {
        weights[symbol] = mass(tail, edge(symbol), edge(symbol + 1));
    }
    weights[kEscapeSymbol] = 2 * mass(tail, edge(kEscapeSymbol), 4 * edge(kEscapeSymbol));
    return rans::Table(rans::normalize(weights));
}

} // namespace

const rans::Table *tables_for(size_t tail) {
    static std::array<std::once_flag, kTails> made;
    static std::array<const std::vector<rans::Table> *, kTails> families; // never freed: a save may outlive main()
    std::call_once(made.at(tail), [tail] {
        auto *family = new std::vector<rans::Table>;
        for (int scale_class = 0; scale_class < kClasses; ++scale_class) {
            family->push_back(make_table(kShapes[tail], scale_class));
        }
        families[tail] = family;
    });
    return families[tail]->data();
}

} // namespace kvseq::entropy
