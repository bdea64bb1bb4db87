#include "codec/common/profile_dims.h"

#include "codec/common/profile.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

// The memory is this share of the joint values.
constexpr double kMemoryShare = 0.25;
// Decoding a token may take this many multiply-adds in the large maps, for each of the model's weights.
constexpr double kMaxProductsPerWeight = 0.04;

// Allowances for what a GGUF file holds besides the tensors' data: keys, names and padding.
constexpr size_t kFileOverhead = 1024;
constexpr size_t kStageOverhead = 1024;
constexpr size_t kDraftOverhead = 256;

// A profile may take a tenth of the model at Q8_0, but no more than 150 MB until that is a very small part of it.
double profile_budget(uint64_t n_weights) {
    constexpr double kQ8BytesPerWeight = 34.0 / 32;
    constexpr double kSmallModelShare = 0.099;
    constexpr double kMediumModelBytes = 148e6;
    constexpr double kLargeModelShare = 0.015;

    const double model_bytes = kQ8BytesPerWeight * static_cast<double>(n_weights);
    return std::min(kSmallModelShare * model_bytes, std::max(kMediumModelBytes, kLargeModelShare * model_bytes));
}

// The weights of a stage's mix, axes and direct_mix. Stages whose joint values have this root mean square have no more.
uint64_t large_map_weights(const ProfileDims &dims, size_t width) {
    const size_t summary_width = dims.joint + dims.memory;
    const size_t n_predicted_direct = dims.predicts_direct ? width - std::min(width, dims.joint) : 0;
    return summary_width * summary_width + dims.joint * dims.joint + summary_width * n_predicted_direct;
}

uint64_t stage_bytes(const ProfileDims &dims, const Heads &layer) {
    const size_t width = layer.width();
    uint64_t bytes = kStageOverhead + large_map_weights(dims, width);
    bytes += 2 * width * sizeof(float);                          // mean and basis_scale
    bytes += width * std::max(layer.head_k, layer.head_v);       // basis
    bytes += width / kOrderGroup * sizeof(uint32_t);             // order
    bytes += (3 * dims.joint + 2 * dims.memory) * sizeof(float); // axis_scale, mix_scale and summary_scale
    bytes += kMatchKinds * kTaps * width;                        // taps
    bytes += StageModel::importance_size(width) * sizeof(float); // importance
    if (dims.predicts_direct) {
        bytes += width * sizeof(float); // direct_scale, at most
    }
    if (dims.draft_width > 0) {
        bytes += kDraftOverhead;
        bytes += 2 * dims.draft_width * sizeof(float); // draft_norm
        bytes += dims.draft_width * dims.joint;        // draft_mix
        bytes += dims.joint * sizeof(float);           // draft_scale
    }
    return bytes;
}

} // namespace

uint64_t ProfileDims::profile_bytes(const Geometry &geometry) const {
    uint64_t bytes = kFileOverhead;
    for (const Heads &layer : geometry.layers) {
        bytes += stage_bytes(*this, layer);
    }
    return bytes;
}

ProfileDims ProfileDims::for_model(const Geometry &geometry, uint64_t n_weights, size_t draft_width, double share) {
    const auto max_bytes = static_cast<uint64_t>(share * profile_budget(n_weights));
    const auto max_products = static_cast<uint64_t>(share * kMaxProductsPerWeight * static_cast<double>(n_weights));
    ProfileDims dims;
    dims.draft_width = draft_width;
    for (dims.joint = geometry.max_stage_width();; dims.joint -= kernels::kPanelWidth) {
        const auto memory = static_cast<size_t>(kMemoryShare * static_cast<double>(dims.joint));
        dims.memory = memory / kernels::kPanelWidth * kernels::kPanelWidth;
        // Where most values are direct, they take most of the bits, and much of what they hold is in the joint ones.
        dims.predicts_direct = 2 * dims.joint < geometry.max_stage_width();
        const bool is_quick =
            geometry.layers.size() * large_map_weights(dims, geometry.max_stage_width()) <= max_products;
        if (dims.joint <= kernels::kPanelWidth || (is_quick && dims.profile_bytes(geometry) <= max_bytes)) {
            return dims;
        }
    }
}

} // namespace kvseq::codec
