#include "codec/geometry.h"

#include <cmath>

namespace kvseq::codec {
namespace {
constexpr uint32_t kMostLayers = 1024, kMostHeads = 256, kLargestHead = 512;
}

Slice Geometry::slice(size_t stage) const {
    const auto part = static_cast<uint32_t>(stage % n_slices);
    const uint32_t first = n_heads * part / n_slices, last = n_heads * (part + 1) / n_slices;
    return {static_cast<uint32_t>(stage / n_slices), first, last - first, head_k, head_v};
}

size_t Geometry::widest() const { return count_of(n_heads, n_slices) * (head_k + head_v); }

bool Geometry::is_workable() const {
    const auto workable = [](uint32_t head) { return head > 0 && head % 16 == 0 && head <= kLargestHead; };
    return n_layers > 0 && n_layers <= kMostLayers && n_heads <= kMostHeads && n_slices > 0 && n_slices <= n_heads &&
           workable(head_k) && workable(head_v) && 2 * frequencies.size() <= head_k;
}

bool Geometry::fits(const state::Kv &kv) const {
    bool same = is_workable() && kv.shape.n_layers() == n_layers;
    for (size_t i = 0; same && i < kv.shape.tensors.size(); ++i) {
        const state::TensorShape &tensor = kv.shape.tensors[i];
        const size_t head = i < n_layers ? head_k : head_v,
                     block = i < n_layers ? kv.shape.hadamard_k : kv.shape.hadamard_v;
        const size_t bytes = tensor.type == state::kTypeF16 ? 2 * head
                             : kv.converter                 ? kv.converter->bytes_for(tensor.type, head)
                                                            : 0;
        same = tensor.row_bytes == bytes * n_heads &&
               (block == 0 || ((block & (block - 1)) == 0 && head % block == 0)) &&
               (i < n_layers || kv.v_element == 0 || bytes == head * kv.v_element);
    }
    return same;
}

void Geometry::write(Writer &out) const {
    for (const uint32_t field : {n_layers, n_heads, head_k, head_v, n_slices}) {
        out.varint(field);
    }
    out.varint(frequencies.size());
    out.raw(frequencies);
    out.raw(pairing);
}

Geometry Geometry::read(Reader &in) {
    Geometry geometry;
    for (uint32_t *field :
         {&geometry.n_layers, &geometry.n_heads, &geometry.head_k, &geometry.head_v, &geometry.n_slices}) {
        *field = in.varint(UINT32_MAX);
    }
    geometry.frequencies = in.array<float>(in.varint());
    geometry.pairing = in.array<Pairing>(geometry.n_layers);
    bool sound = geometry.is_workable();
    for (const Pairing pairing : geometry.pairing) {
        sound &= pairing <= Pairing::halves;
    }
    for (const float frequency : geometry.frequencies) {
        sound &= std::isfinite(frequency);
    }
    require_sound(sound, "an impossible geometry");
    return geometry;
}

} // namespace kvseq::codec
