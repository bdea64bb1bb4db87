#include "codec/lossy/encoder/sinks.h"

#include "codec/common/values.h"
#include "codec/lossy/section.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvseq::codec::lossy {
namespace {

// A position's energy is compared with the 90th percentile, since a repeated token can make most positions sinks. In
// SmolLM2 a sink has about 0.04 of that, and other tokens have 0.3 or more.
constexpr float kMaxSinkEnergy = 0.16F;
constexpr size_t kMaxVotingLayers = 7;

// The squared length of one layer's V at each of positions [begin, end).
std::vector<float> v_energies(const state::Kv &kv, const Slice &layer, uint32_t begin, uint32_t end) {
    std::vector<float> buffer(kTileTokens * layer.width());
    const Rows<float> rows{buffer.data(), layer.width()};
    const size_t width_v = layer.width() - layer.width_k();
    std::vector<float> energies;
    for (size_t position = begin; position < end; position += kTileTokens) {
        const size_t n_rows = std::min(kTileTokens, end - position);
        read_values(kv, layer, position, n_rows, rows);
        for (size_t row = 0; row < n_rows; ++row) {
            const float *v = rows[row] + layer.width_k();
            const float energy = std::inner_product(v, v + width_v, v, 0.0F);
            energies.push_back(std::isnan(energy) ? INFINITY : energy); // NaN cannot be sorted
        }
    }
    return energies;
}

float ninetieth_percentile(std::vector<float> values) {
    const auto chosen = values.begin() + static_cast<ptrdiff_t>((values.size() - 1) * 9 / 10);
    std::nth_element(values.begin(), chosen, values.end());
    return *chosen;
}

} // namespace

std::vector<bool> detect_sinks(const state::Kv &kv, const Geometry &geometry, uint32_t begin, uint32_t end,
                               Pool &pool) {
    const size_t first_deep_layer = geometry.layers.size() / 2;
    const size_t n_deep_layers = geometry.layers.size() - first_deep_layer;
    const size_t n_voters = std::min(n_deep_layers, kMaxVotingLayers);
    std::vector<std::vector<float>> energies(n_voters);
    pool.each(n_voters, [&](size_t voter) {
        const size_t layer = first_deep_layer + voter * n_deep_layers / n_voters;
        energies[voter] = v_energies(kv, geometry.whole(layer), begin, end);
    });

    std::vector<size_t> votes(end - begin);
    for (const std::vector<float> &layer_energies : energies) {
        const float limit = kMaxSinkEnergy * ninetieth_percentile(layer_energies);
        for (size_t i = 0; i < votes.size(); ++i) {
            if (layer_energies[i] < limit) {
                ++votes[i];
            }
        }
    }
    std::vector<bool> is_small;
    for (const size_t n_votes : votes) {
        is_small.push_back(2 * n_votes > n_voters);
    }
    return is_small;
}

} // namespace kvseq::codec::lossy
