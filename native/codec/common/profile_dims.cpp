#include "codec/common/profile_dims.h"

namespace kvseq::codec {
namespace {
constexpr size_t kWidestStage = 640, kMostMemory = 384;
}

uint64_t ProfileDims::profile_bytes(Geometry geometry) const {
    geometry.n_slices = n_slices;
    uint64_t bytes = 1024;
    for (size_t stage = 0; stage < geometry.n_stages(); ++stage) {
        const Slice slice = geometry.slice(stage);
        const size_t width = slice.width(),
                     mixed = stage ? (width + memory) * (geometry.slice(stage - 1).width() + memory) : 0;
        const size_t small_parts =
            36 * width + 4 * memory + 512 + (draft_width ? (width + 8) * draft_width + 4 * width + 256 : 0);
        bytes += mixed + width * width + width * std::max(slice.head_k, slice.head_v) + small_parts;
    }
    return bytes;
}

ProfileDims ProfileDims::for_model(Geometry geometry, uint64_t n_weights, size_t draft_width, double share) {
    // A tenth of the model at Q8_0, but no more than 150 MB until that is a very small part of it.
    // Decoding takes about one multiply-add for each byte, so this bounds its time too.
    const double model_bytes = 1.0625 * static_cast<double>(n_weights);
    const auto budget =
        static_cast<uint64_t>(share * std::min(0.099 * model_bytes, std::max(148e6, 0.015 * model_bytes)));
    ProfileDims dims;
    dims.draft_width = draft_width;
    const auto too_wide = [&] {
        geometry.n_slices = dims.n_slices;
        return geometry.widest() > kWidestStage || dims.profile_bytes(geometry) > budget;
    };
    uint32_t most_heads = 0;
    for (const Heads &layer : geometry.layers) {
        most_heads = std::max(most_heads, layer.n_heads);
    }
    while (dims.n_slices < most_heads && too_wide()) {
        ++dims.n_slices;
    }
    for (dims.memory = kMostMemory; dims.memory > 0 && dims.profile_bytes(geometry) > budget;) {
        dims.memory -= 16;
    }
    return dims;
}

} // namespace kvseq::codec
