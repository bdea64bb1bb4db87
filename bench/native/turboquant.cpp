// TurboQuant's per-vector quantizer (arXiv 2504.19874), from its description: keep each head's norm, rotate
// its direction at random, and round each coordinate to the Lloyd-Max levels of a Gaussian.
#include "bench.h"
#include "calibrate/trial.h"
#include "codec/common/values.h"
#include "model/geometry.h"

#include <cmath>
#include <random>

namespace kvseq::bench {
namespace {

std::vector<float> lloyd_max(int bits) {
    const size_t count = size_t{1} << bits;
    std::vector<float> levels(count);
    for (size_t i = 0; i < count; ++i) {
        levels[i] = 5 * (static_cast<float>(i) + 0.5F) / static_cast<float>(count) - 2.5F;
    }
    for (int round = 0; round < 500; ++round) {
        const std::vector<float> old = levels;
        for (size_t i = 0; i < count; ++i) {
            const double low = i ? (old[i - 1] + old[i]) / 2 : -9, high = i + 1 < count ? (old[i] + old[i + 1]) / 2 : 9;
            const double mass = (std::erf(high / M_SQRT2) - std::erf(low / M_SQRT2)) / 2;
            levels[i] = static_cast<float>((std::exp(-low * low / 2) - std::exp(-high * high / 2)) /
                                           std::sqrt(2 * M_PI) / mass);
        }
    }
    return levels;
}

// Two rounds of random signs and a Hadamard transform stand in for a dense random rotation.
void round_head(float *head, size_t size, const std::vector<float> &levels, const std::vector<float> &signs) {
    const auto flip = [&](size_t round) {
        std::transform(head, head + size, &signs[round * size], head, std::multiplies<>());
    };
    const size_t block = size & (0 - size);
    for (const size_t round : {0, 1}) {
        flip(round);
        codec::hadamard(head, size, block);
    }
    const float unit = std::sqrt(std::inner_product(head, head + size, head, 1e-20F) / static_cast<float>(size));
    for (size_t c = 0; c < size; ++c) {
        const auto nearer = [x = head[c] / unit](float a, float b) { return std::abs(a - x) < std::abs(b - x); };
        head[c] = unit * *std::min_element(levels.begin(), levels.end(), nearer);
    }
    for (const size_t round : {1, 0}) {
        codec::hadamard(head, size, block);
        flip(round);
    }
}

} // namespace

double turboquant(const codec::Geometry &geometry, const state::Kv &kv, int bits, Pool &pool) {
    const std::vector<float> levels = lloyd_max(bits);
    std::mt19937 random(geometry.layers.size());
    std::vector<float> signs(2 * geometry.widest());
    std::generate(signs.begin(), signs.end(), [&] { return random() % 2 ? 1.0F : -1.0F; });
    pool.each(geometry.layers.size(), [&](size_t layer) {
        const codec::Slice slice = geometry.whole(layer);
        std::vector<float> row(slice.width());
        for (size_t t = 0; t < kv.n_tokens; ++t) {
            codec::read_values(kv, slice, t, 1, {row.data(), 0});
            for (size_t part = 0; part < slice.n_parts(); ++part) {
                round_head(&row[slice.part_offset(part)], slice.part_size(part), levels, signs);
            }
            codec::write_values(kv, slice, t, 1, {row.data(), 0});
        }
    });
    double token_bits = 0;
    for (const codec::Heads &layer : geometry.layers) {
        token_bits += static_cast<double>(bits * layer.width() + 16 * layer.n_parts());
    }
    return token_bits;
}

Json turboquant(const Path &model, const Path &from, const Path &to, int bits) {
    const ModelFacts facts = ModelFacts::read(model, {});
    const Buffer<uint8_t> state = InputFile(from).read_all();
    const state::Kv kv = calibrate::kv_of(state.view(), facts.has_values);
    Pool pool(0);
    const double token_bits = turboquant(geometry_of(facts, kv.shape), kv, bits, pool);
    real_files().write(to, {state.view()});
    return {{{"bytes", token_bits * kv.n_tokens / 8}}};
}

} // namespace kvseq::bench
