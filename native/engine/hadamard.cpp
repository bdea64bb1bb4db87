#include "engine/hadamard.h"

#include "codec/common/rope.h"
#include "model/geometry.h"
#include "model/ggml_types.h"

namespace kvseq {
namespace {

constexpr uint32_t kMinHadamardBlock = 64;
// In a hybrid model, a convolution makes the first few positions differ from the others.
constexpr size_t kUnsettledPositions = 8;

bool can_be_rotated(const state::TensorShape &tensor, size_t head_size) {
    const bool is_quantized = values_per_row(tensor) != 0 && ggml_is_quantized(static_cast<ggml_type>(tensor.type));
    return is_quantized && head_size != 0 && head_size % kMinHadamardBlock == 0;
}

// For a repeated token, K differs between positions by RoPE alone. This gives the share of the first layer's energy
// that still varies once RoPE is undone, which is next to nothing in the right basis.
std::optional<double> unexplained_energy(state::Kv kv, const ModelFacts &facts) {
    add_converter(kv);
    codec::Geometry geometry = geometry_of(facts, kv.shape);
    if (!geometry.fits(kv)) {
        return std::nullopt;
    }
    Pool pool(1);
    const size_t count = kv.end() - kUnsettledPositions;
    codec::detect_pairing(geometry, kv, kUnsettledPositions, kv.end(), pool);
    const codec::Slice layer = geometry.whole(0);
    std::vector<float> values(count * layer.width());
    const Rows<float> rows{values.data(), layer.width()};
    codec::read_values(kv, layer, kUnsettledPositions, count, rows);
    codec::Rope(geometry.frequencies, kUnsettledPositions, count, pool).undo(layer, kUnsettledPositions, count, rows);

    double energy = 0;
    double energy_of_mean = 0;
    for (size_t channel = 0; channel < layer.width_k(); ++channel) {
        double sum = 0;
        for (size_t row = 0; row < count; ++row) {
            sum += rows[row][channel];
            energy += rows[row][channel] * rows[row][channel];
        }
        energy_of_mean += sum * sum / static_cast<double>(count);
    }
    return 1 - energy_of_mean / energy;
}

} // namespace

void mark_as_rotated(state::Parsed &cache, uint32_t head_k) {
    const state::Shape &shape = cache.layout.shape;
    const state::TensorShape &k = shape.tensors.front();
    const state::TensorShape &v = shape.tensors[shape.n_layers()];
    const size_t n_heads = head_k == 0 ? 0 : values_per_row(k) / head_k;
    const size_t head_v = n_heads == 0 ? 0 : values_per_row(v) / n_heads;
    const uint32_t largest_power_of_two = head_k & -head_k; // that divides the head
    state::set_hadamard(cache, can_be_rotated(k, head_k) ? largest_power_of_two : 0,
                        can_be_rotated(v, head_v) ? kMinHadamardBlock : 0);
}

std::optional<bool> is_rotated(const state::Parsed &repeated, const ModelFacts &facts) {
    constexpr double kClearMargin = 4;
    constexpr double kNegligibleEnergy = 1e-6; // which is all that is left in a layer without RoPE

    state::Parsed rotated = repeated;
    mark_as_rotated(rotated, facts.head_k);
    if (rotated.kv->shape == repeated.kv->shape) {
        return false;
    }
    const std::optional<double> if_plain = unexplained_energy(*repeated.kv, facts);
    const std::optional<double> if_rotated = unexplained_energy(*rotated.kv, facts);
    if (!if_plain || !if_rotated) {
        return std::nullopt;
    }
    if (*if_plain > kClearMargin * *if_rotated + kNegligibleEnergy) {
        return true;
    }
    if (*if_rotated > kClearMargin * *if_plain + kNegligibleEnergy) {
        return false;
    }
    return std::nullopt;
}

} // namespace kvseq
