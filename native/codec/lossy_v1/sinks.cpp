#include "codec/lossy_v1/sinks.h"

#include "codec/common/values.h"
#include "codec/lossy_v1/section.h"
#include "codec/lossy_v1/sequence.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvseq::codec {
namespace {

// Of the median energy. In SmolLM2 a sink has at most 0.14, and other tokens 0.4 or more.
constexpr float kDrained = 0.25F;
constexpr size_t kMostVoters = 7;      // layers, from the deeper half
constexpr uint32_t kLeastToJudge = 16; // positions; among fewer, a sequence's first are taken for sinks unseen

// For each position, whether its values in this layer are drained.
Bytes drained_in(const Slice &layer, const state::Kv &kv, uint32_t begin, uint32_t end) {
    std::vector<float> tile(kTileTokens * layer.width()), energies;
    const Rows<float> rows{tile.data(), layer.width()};
    for (size_t at = begin; at < end; at += kTileTokens) {
        const size_t count = std::min(kTileTokens, end - at);
        read_values(kv, layer, at, count, rows);
        for (size_t t = 0; t < count; ++t) {
            const float *values = rows[t] + layer.width_k();
            const float energy = std::inner_product(values, values + (layer.width() - layer.width_k()), values, 0.0F);
            energies.push_back(std::isnan(energy) ? INFINITY : energy);
        }
    }
    std::vector<float> sorted = energies;
    const auto median = sorted.begin() + static_cast<ptrdiff_t>(sorted.size() / 2);
    std::nth_element(sorted.begin(), median, sorted.end());
    Bytes drained(energies.size());
    std::transform(energies.begin(), energies.end(), drained.begin(),
                   [&](float energy) { return energy < kDrained * *median; });
    return drained;
}

} // namespace

Bytes find_sinks(const Geometry &geometry, const state::Kv &kv, uint32_t begin, uint32_t end, Pool &pool) {
    // A short range is judged beside the positions before it.
    const uint32_t first = std::min(begin, end - std::min(end - kv.begin, kLeastToJudge));
    const size_t shallow = geometry.layers.size() / 2, deep = geometry.layers.size() - shallow;
    std::vector<Bytes> votes(std::min(deep, kMostVoters));
    pool.each(votes.size(), [&](size_t i) {
        votes[i] = drained_in(geometry.whole(shallow + i * deep / votes.size()), kv, first, end);
    });
    Bytes is_sink;
    for (uint32_t at = begin; at < end; ++at) {
        const size_t n_for =
            std::count_if(votes.begin(), votes.end(), [&](const Bytes &vote) { return vote[at - first] != 0; });
        is_sink.push_back(2 * n_for > votes.size() || (at < kSinkTokens && end - first < kLeastToJudge));
    }
    return is_sink;
}

} // namespace kvseq::codec
