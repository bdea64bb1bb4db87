// TurboQuant's per-vector quantizer (arXiv 2504.19874), from its description: keep each head's norm, rotate
// its direction at random, and round each coordinate to the Lloyd-Max levels of a Gaussian.
#include "bench.h"
#include "calibrate/context_trial.h"
#include "codec/common/values.h"
#include "model/geometry.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace kvseq::bench {
namespace {

// Returns the mean of a standard Gaussian between two bounds.
double gaussian_mean_between(double low, double high) {
    const double mass = (std::erf(high / M_SQRT2) - std::erf(low / M_SQRT2)) / 2;
    return (std::exp(-low * low / 2) - std::exp(-high * high / 2)) / std::sqrt(2 * M_PI) / mass;
}

// Returns the levels that quantize a standard Gaussian with the least squared error, by Lloyd's algorithm.
std::vector<float> lloyd_max_levels(int bits) {
    constexpr int kIterations = 500;
    constexpr float kInitialRange = 5; // The levels start evenly spread over this range, around zero.
    constexpr double kTail = 9;        // A Gaussian has no mass to speak of beyond this.
    const size_t count = size_t{1} << bits;
    std::vector<float> levels(count);
    for (size_t i = 0; i < count; ++i) {
        levels[i] = kInitialRange * (static_cast<float>(i) + 0.5F) / static_cast<float>(count) - kInitialRange / 2;
    }
    std::vector<double> bounds(count + 1);
    bounds.front() = -kTail;
    bounds.back() = kTail;
    for (int iteration = 0; iteration < kIterations; ++iteration) {
        for (size_t i = 1; i < count; ++i) {
            bounds[i] = (levels[i - 1] + levels[i]) / 2;
        }
        for (size_t i = 0; i < count; ++i) {
            levels[i] = static_cast<float>(gaussian_mean_between(bounds[i], bounds[i + 1]));
        }
    }
    return levels;
}

class TurboQuantizer {
  public:
    TurboQuantizer(int bits, size_t max_head_size, uint32_t seed)
        : levels_(lloyd_max_levels(bits)), signs_(2 * max_head_size) {
        std::mt19937 random(seed);
        for (float &sign : signs_) {
            sign = random() % 2 == 1 ? 1.0F : -1.0F;
        }
    }

    // Replaces a head's values with what they would decode to.
    void round(float *head, size_t size) const {
        // Two rounds of random signs and a Hadamard transform stand in for a dense random rotation.
        const float *first_signs = signs_.data();
        const float *second_signs = signs_.data() + size;
        flip_signs(head, size, first_signs);
        mix(head, size);
        flip_signs(head, size, second_signs);
        mix(head, size);

        constexpr float kMinEnergy = 1e-20F; // A head of zeros must not divide by zero.
        const float rms = std::sqrt(std::inner_product(head, head + size, head, kMinEnergy) / static_cast<float>(size));
        for (size_t channel = 0; channel < size; ++channel) {
            head[channel] = rms * nearest_level(head[channel] / rms);
        }

        // Each step of the rotation is its own inverse.
        mix(head, size);
        flip_signs(head, size, second_signs);
        mix(head, size);
        flip_signs(head, size, first_signs);
    }

  private:
    static void flip_signs(float *head, size_t size, const float *signs) {
        for (size_t channel = 0; channel < size; ++channel) {
            head[channel] *= signs[channel];
        }
    }

    // Applies a Hadamard transform, in blocks of the largest power of two that divides `size`.
    static void mix(float *head, size_t size) {
        size_t block = 1;
        while (2 * block <= size && size % (2 * block) == 0) {
            block *= 2;
        }
        codec::hadamard(head, size, block);
    }

    float nearest_level(float value) const {
        const auto is_nearer = [value](float a, float b) { return std::abs(a - value) < std::abs(b - value); };
        return *std::min_element(levels_.begin(), levels_.end(), is_nearer);
    }

    std::vector<float> levels_;
    std::vector<float> signs_;
};

} // namespace

double turboquant(const codec::Geometry &geometry, const state::Kv &kv, int bits, Pool &pool) {
    const TurboQuantizer quantizer(bits, geometry.max_stage_width(), /*seed=*/geometry.layers.size());
    pool.each(geometry.layers.size(), [&](size_t layer) {
        const codec::Slice slice = geometry.whole(layer);
        std::vector<float> row(slice.width());
        for (size_t position = 0; position < kv.n_tokens; ++position) {
            codec::read_values(kv, slice, position, 1, {row.data(), 0});
            for (size_t part = 0; part < slice.n_parts(); ++part) {
                quantizer.round(&row[slice.part_offset(part)], slice.part_size(part));
            }
            codec::write_values(kv, slice, position, 1, {row.data(), 0});
        }
    });

    constexpr size_t kNormBits = 16; // Each head's K and V keep their norm as an f16.
    double bits_per_token = 0;
    for (const codec::Heads &layer : geometry.layers) {
        bits_per_token += static_cast<double>(bits * layer.width() + kNormBits * layer.n_parts());
    }
    return bits_per_token;
}

Json turboquant(const Path &model, const Path &from, const Path &to, int bits) {
    const ModelFacts facts = ModelFacts::read(model, {});
    const Buffer<uint8_t> state = InputFile(from).read_all();
    const state::Kv kv = calibrate::parse_attention_kv(state.view(), facts.has_values);
    Pool pool(0);
    const double bits_per_token = turboquant(geometry_of(facts, kv.shape), kv, bits, pool);
    real_files().write(to, {state.view()});
    const Json row = {{"bytes", bits_per_token * kv.n_tokens / 8}};
    return Json::array({row});
}

} // namespace kvseq::bench
