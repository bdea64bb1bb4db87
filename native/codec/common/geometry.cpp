#include "codec/common/geometry.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace {

constexpr uint32_t kMostHeads = 256, kLargestHead = 1024;

bool same_sizes(const Heads &a, const Heads &b) {
    return a.n_heads == b.n_heads && a.head_k == b.head_k && a.head_v == b.head_v;
}

} // namespace

size_t Geometry::n_stages() const {
    size_t count = 0;
    for (const Heads &layer : layers) {
        count += std::min(n_slices, layer.n_heads);
    }
    return count;
}

Slice Geometry::slice(size_t stage) const {
    for (size_t layer = 0;; ++layer) {
        const uint32_t n_heads = layers.at(layer).n_heads, count = std::min(n_slices, n_heads);
        if (stage < count) {
            const auto part = static_cast<uint32_t>(stage);
            Slice found = whole(layer);
            found.first_head = n_heads * part / count;
            found.n_heads = n_heads * (part + 1) / count - found.first_head;
            return found;
        }
        stage -= count;
    }
}

size_t Geometry::widest() const {
    size_t most = 0;
    for (const Heads &layer : layers) {
        most = std::max(most, count_of(layer.n_heads, n_slices) * (layer.head_k + layer.head_v));
    }
    return most;
}

size_t Geometry::n_values() const {
    size_t sum = 0;
    for (const Heads &layer : layers) {
        sum += layer.width();
    }
    return sum;
}

bool Geometry::is_workable() const {
    const auto workable = [&](const Heads &layer) {
        return layer.n_heads > 0 && layer.n_heads <= kMostHeads && layer.head_k > 0 &&
               (layer.head_k | layer.head_v) % 16 == 0 && std::max(layer.head_k, layer.head_v) <= kLargestHead &&
               2 * frequencies.size() <= layer.head_k && layer.pairing <= Pairing::halves_last;
    };
    return !layers.empty() && layers.size() <= state::kMostLayers && n_slices > 0 &&
           std::all_of(layers.begin(), layers.end(), workable);
}

bool Geometry::fits(const state::Kv &kv) const {
    const size_t n_layers = layers.size();
    bool same = is_workable() && kv.shape.n_layers() == n_layers;
    for (size_t i = 0; same && i < kv.shape.tensors.size(); ++i) {
        const state::TensorShape &tensor = kv.shape.tensors[i];
        const Heads &layer = layers[i % n_layers];
        const size_t head = i < n_layers ? layer.head_k : layer.head_v;
        const size_t block = i < n_layers ? kv.shape.hadamard_k : kv.shape.hadamard_v;
        const size_t bytes = tensor.type == state::kTypeF16 ? 2 * head
                             : kv.converter                 ? kv.converter->bytes_for(tensor.type, head)
                                                            : 0;
        same = tensor.row_bytes == bytes * layer.n_heads && (bytes > 0) == (head > 0) &&
               (block == 0 || ((block & (block - 1)) == 0 && head % block == 0)) &&
               (i < n_layers || kv.v_element == 0 || bytes == head * kv.v_element);
    }
    return same;
}

bool Geometry::resembles(const Geometry &other) const {
    return frequencies == other.frequencies &&
           std::equal(layers.begin(), layers.end(), other.layers.begin(), other.layers.end(), same_sizes);
}

void Geometry::write(Writer &out) const {
    out.varint(n_slices);
    out.varint(frequencies.size());
    out.raw(frequencies);
    out.varint(layers.size());
    for (size_t i = 0, run = 0; i < layers.size(); i += run) {
        const Heads &layer = layers[i];
        for (run = 1; i + run < layers.size() && same_sizes(layers[i + run], layer) &&
                      layers[i + run].pairing == layer.pairing;) {
            ++run;
        }
        out.varint(run);
        for (const uint32_t field : {layer.n_heads, layer.head_k, layer.head_v}) {
            out.varint(field);
        }
        out.put(layer.pairing);
    }
}

Geometry Geometry::read(Reader &in) {
    Geometry geometry;
    geometry.n_slices = in.varint(kMostHeads);
    geometry.frequencies = in.array<float>(in.varint());
    for (const size_t n_layers = in.varint(state::kMostLayers); geometry.layers.size() < n_layers;) {
        const size_t run = in.varint(n_layers - geometry.layers.size());
        Heads layer;
        for (uint32_t *field : {&layer.n_heads, &layer.head_k, &layer.head_v}) {
            *field = in.varint(UINT32_MAX);
        }
        layer.pairing = in.get<Pairing>();
        geometry.layers.insert(geometry.layers.end(), run, layer);
    }
    const auto is_finite = [](float frequency) { return std::isfinite(frequency); };
    require_sound(geometry.is_workable() &&
                      std::all_of(geometry.frequencies.begin(), geometry.frequencies.end(), is_finite),
                  "an impossible geometry");
    return geometry;
}

} // namespace kvseq::codec
