#include "model/geometry.h"

#include "model/ggml_types.h"

namespace kvseq {
namespace {

codec::Geometry divide_into_heads(const state::Shape &shape, uint32_t head_k, const std::vector<float> &frequencies) {
    codec::Geometry geometry;
    geometry.frequencies = frequencies;
    for (size_t layer = 0; layer < shape.n_layers(); ++layer) {
        const size_t width_k = values_per_row(shape.tensors[layer]);
        const size_t width_v = values_per_row(shape.tensors[shape.n_layers() + layer]);
        codec::Heads heads;
        heads.head_k = head_k;
        heads.n_heads = head_k == 0 ? 0 : width_k / head_k;
        heads.head_v = heads.n_heads == 0 ? 0 : width_v / heads.n_heads;
        geometry.layers.push_back(heads);
    }
    return geometry;
}

} // namespace

codec::Geometry geometry_of(const ModelFacts &facts, const state::Shape &shape) {
    return divide_into_heads(shape, facts.head_k, facts.frequencies);
}

std::function<codec::Geometry(const state::Shape &)> window_geometry_of(const ModelFacts &facts) {
    return [head_k = facts.window_head_k, frequencies = facts.window_frequencies](const state::Shape &shape) {
        return divide_into_heads(shape, head_k, frequencies);
    };
}

} // namespace kvseq
