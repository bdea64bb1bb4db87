#include "codec/common/geometry.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace {

// The stored format's limits, which bound what a decoder allocates.
constexpr uint32_t kMaxHeads = 256;
constexpr uint32_t kMaxHeadSize = 1024;
// The matrix kernels and the entropy coder take this many channels at a time.
constexpr uint32_t kChannelMultiple = 16;

bool have_same_sizes(const Heads &a, const Heads &b) {
    return a.n_heads == b.n_heads && a.head_k == b.head_k && a.head_v == b.head_v;
}

bool is_supported_head_size(uint32_t size) { return size % kChannelMultiple == 0 && size <= kMaxHeadSize; }

bool is_supported_layer(const Heads &layer, size_t n_rope_pairs) {
    if (layer.n_heads == 0 || layer.n_heads > kMaxHeads) {
        return false;
    }
    if (layer.head_k == 0 || !is_supported_head_size(layer.head_k) || !is_supported_head_size(layer.head_v)) {
        return false;
    }
    return 2 * n_rope_pairs <= layer.head_k && layer.pairing <= Pairing::halves_last;
}

// The bytes that a head of `head_size` values takes in a tensor, or 0 if the tensor's type cannot be converted, or the
// head is not a whole number of its blocks.
size_t head_bytes(const state::Kv &kv, const state::TensorShape &tensor, size_t head_size) {
    if (tensor.type == state::kTypeF16) {
        return head_size * sizeof(uint16_t);
    }
    return kv.converter ? kv.converter->bytes_for(tensor.type, head_size) : 0;
}

// Whether the tensor's rows are `n_heads` heads of `head_size` values, in a type that can be converted.
bool holds_heads(const state::Kv &kv, const state::TensorShape &tensor, size_t n_heads, size_t head_size) {
    const size_t bytes = head_bytes(kv, tensor, head_size);
    return tensor.row_bytes == bytes * n_heads && (bytes > 0) == (head_size > 0);
}

// Whether a head is a whole number of Hadamard blocks. `block` is 0 if the cache is not rotated.
bool fits_hadamard(size_t head_size, size_t block) {
    if (block == 0) {
        return true;
    }
    const bool is_power_of_two = (block & (block - 1)) == 0;
    return is_power_of_two && head_size % block == 0;
}

bool layer_fits(const Heads &heads, const state::Kv &kv, size_t layer) {
    const state::TensorShape &k = kv.shape.tensors[layer];
    const state::TensorShape &v = kv.shape.tensors[kv.shape.n_layers() + layer];
    if (!holds_heads(kv, k, heads.n_heads, heads.head_k) || !holds_heads(kv, v, heads.n_heads, heads.head_v)) {
        return false;
    }
    if (!fits_hadamard(heads.head_k, kv.shape.hadamard_k) || !fits_hadamard(heads.head_v, kv.shape.hadamard_v)) {
        return false;
    }
    const bool is_v_transposed = kv.v_element_bytes != 0;
    return !is_v_transposed || head_bytes(kv, v, heads.head_v) == size_t{heads.head_v} * kv.v_element_bytes;
}

// How many consecutive layers, from `first` on, have the same heads and pairing.
size_t count_equal_layers(const std::vector<Heads> &layers, size_t first) {
    size_t end = first + 1;
    while (end < layers.size() && have_same_sizes(layers[end], layers[first]) &&
           layers[end].pairing == layers[first].pairing) {
        ++end;
    }
    return end - first;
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
    size_t layer = 0;
    size_t index = stage; // among the stages of `layer` and the layers after it
    while (index >= std::min(n_slices, layers.at(layer).n_heads)) {
        index -= std::min(n_slices, layers[layer].n_heads);
        ++layer;
    }
    const uint32_t layer_heads = layers[layer].n_heads;
    const uint32_t layer_stages = std::min(n_slices, layer_heads);
    Slice found = whole(layer);
    found.first_head = static_cast<uint32_t>(layer_heads * index / layer_stages);
    found.n_heads = static_cast<uint32_t>(layer_heads * (index + 1) / layer_stages) - found.first_head;
    return found;
}

size_t Geometry::max_stage_width() const {
    size_t max_width = 0;
    for (const Heads &layer : layers) {
        const size_t max_heads = ceil_div(layer.n_heads, n_slices);
        max_width = std::max(max_width, max_heads * (layer.head_k + layer.head_v));
    }
    return max_width;
}

size_t Geometry::n_values() const {
    size_t sum = 0;
    for (const Heads &layer : layers) {
        sum += layer.width();
    }
    return sum;
}

bool Geometry::is_supported() const {
    if (layers.empty() || layers.size() > state::kMaxLayers || n_slices == 0) {
        return false;
    }
    return std::all_of(layers.begin(), layers.end(),
                       [&](const Heads &layer) { return is_supported_layer(layer, frequencies.size()); });
}

bool Geometry::fits(const state::Kv &kv) const {
    if (!is_supported() || kv.shape.n_layers() != layers.size()) {
        return false;
    }
    for (size_t layer = 0; layer < layers.size(); ++layer) {
        if (!layer_fits(layers[layer], kv, layer)) {
            return false;
        }
    }
    return true;
}

bool Geometry::resembles(const Geometry &other) const {
    return frequencies == other.frequencies &&
           std::equal(layers.begin(), layers.end(), other.layers.begin(), other.layers.end(), have_same_sizes);
}

void Geometry::write(Writer &out) const {
    out.varint(n_slices);
    out.varint(frequencies.size());
    out.raw(frequencies);
    out.varint(layers.size());
    // Layers are run-length coded, since most models have only one kind.
    size_t n_written = 0;
    while (n_written < layers.size()) {
        const Heads &layer = layers[n_written];
        const size_t n_equal = count_equal_layers(layers, n_written);
        out.varint(n_equal);
        out.varint(layer.n_heads);
        out.varint(layer.head_k);
        out.varint(layer.head_v);
        out.put(layer.pairing);
        n_written += n_equal;
    }
}

Geometry Geometry::read(Reader &in) {
    Geometry geometry;
    geometry.n_slices = in.varint(kMaxHeads);
    geometry.frequencies = in.array<float>(in.varint());
    const size_t n_layers = in.varint(state::kMaxLayers);
    while (geometry.layers.size() < n_layers) {
        const size_t n_equal = in.varint(n_layers - geometry.layers.size());
        Heads layer;
        layer.n_heads = in.varint(UINT32_MAX);
        layer.head_k = in.varint(UINT32_MAX);
        layer.head_v = in.varint(UINT32_MAX);
        layer.pairing = in.get<Pairing>();
        geometry.layers.insert(geometry.layers.end(), n_equal, layer);
    }
    const bool has_finite_frequencies = std::all_of(geometry.frequencies.begin(), geometry.frequencies.end(),
                                                    [](float frequency) { return std::isfinite(frequency); });
    require_valid(geometry.is_supported() && has_finite_frequencies, "head sizes or RoPE frequencies are out of range");
    return geometry;
}

} // namespace kvseq::codec
