#include "codec/common/profile_dims.h"

#include "codec/common/profile.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

// A stage's maps grow with the square of its width, so wider layers are cut into several stages.
constexpr size_t kMaxStageWidth = 640;
constexpr size_t kMaxMemory = 384;
// The kernels take multiples of this many values.
constexpr size_t kMemoryMultiple = 16;

// Allowances for what a GGUF file holds besides the tensors' data: keys, names and padding.
constexpr size_t kFileOverhead = 1024;
constexpr size_t kStageOverhead = 512;
constexpr size_t kDraftOverhead = 256;

// A profile may take a tenth of the model at Q8_0, but no more than 150 MB until that is a very small part of it.
// Decoding a token takes about one multiply-add for each byte of the profile, so this bounds its time too.
double profile_budget(uint64_t n_weights) {
    constexpr double kQ8BytesPerWeight = 34.0 / 32;
    constexpr double kSmallModelShare = 0.099;
    constexpr double kMediumModelBytes = 148e6;
    constexpr double kLargeModelShare = 0.015;

    const double model_bytes = kQ8BytesPerWeight * static_cast<double>(n_weights);
    return std::min(kSmallModelShare * model_bytes, std::max(kMediumModelBytes, kLargeModelShare * model_bytes));
}

uint64_t stage_bytes(const ProfileDims &dims, const Geometry &geometry, size_t stage) {
    const Slice slice = geometry.slice(stage);
    const size_t width = slice.width();
    const size_t summary_width = width + dims.memory;

    uint64_t bytes = kStageOverhead;
    bytes += 3 * width * sizeof(float);                    // mean, basis_scale and axis_scale
    bytes += width * std::max(slice.head_k, slice.head_v); // basis
    bytes += width * width;                                // axes
    bytes += kMatchKinds * kTaps * width;                  // taps
    bytes += summary_width * sizeof(float);                // mix_scale
    if (stage > 0) {
        bytes += summary_width * (geometry.slice(stage - 1).width() + dims.memory); // mix
    }
    if (dims.draft_width > 0) {
        bytes += kDraftOverhead;
        bytes += 2 * dims.draft_width * sizeof(float); // draft_norm
        bytes += dims.draft_width * width;             // draft_mix
        bytes += width * sizeof(float);                // draft_scale
    }
    return bytes;
}

} // namespace

uint64_t ProfileDims::profile_bytes(Geometry geometry) const {
    geometry.n_slices = n_slices;
    uint64_t bytes = kFileOverhead;
    for (size_t stage = 0; stage < geometry.n_stages(); ++stage) {
        bytes += stage_bytes(*this, geometry, stage);
    }
    return bytes;
}

ProfileDims ProfileDims::for_model(Geometry geometry, uint64_t n_weights, size_t draft_width, double share) {
    const auto budget = static_cast<uint64_t>(share * profile_budget(n_weights));
    ProfileDims dims;
    dims.draft_width = draft_width;

    // Cut the layers as little as fits with no memory. A stage cannot be less than one head.
    uint32_t max_heads = 0;
    for (const Heads &layer : geometry.layers) {
        max_heads = std::max(max_heads, layer.n_heads);
    }
    for (; dims.n_slices < max_heads; ++dims.n_slices) {
        geometry.n_slices = dims.n_slices;
        if (geometry.max_stage_width() <= kMaxStageWidth && dims.profile_bytes(geometry) <= budget) {
            break;
        }
    }

    // Spend the rest of the budget on memory.
    dims.memory = kMaxMemory;
    while (dims.memory > 0 && dims.profile_bytes(geometry) > budget) {
        dims.memory -= kMemoryMultiple;
    }
    return dims;
}

} // namespace kvseq::codec
