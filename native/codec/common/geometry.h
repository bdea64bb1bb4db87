// How a lossy method sees a KV cache: as a sequence of stages.
//
// A stage is some or all of one layer's KV heads. At each stage, a token is one vector: those heads' K channels, and
// then their V channels.
#pragma once

#include "base/bytes.h"
#include "state/kv.h"

#include <vector>

namespace kvseq::codec {

// Which of a K head's channels RoPE rotates together. The numbers are stored.
enum class Pairing : uint8_t {
    none,          // the layer has no RoPE
    adjacent,      // channels 2i and 2i + 1, from the head's start
    halves,        // channels i and i + the number of pairs, from the head's start, as in GPT-NeoX
    adjacent_last, // like `adjacent`, but the rotated channels end the head, as in MLA
    halves_last,   // like `halves`, but the rotated channels end the head
};

// The KV heads of a layer or a stage. A *part* is one head's K or one head's V. The K parts come first.
struct Heads {
    uint32_t n_heads = 0;
    uint32_t head_k = 0; // channels in a K head
    uint32_t head_v = 0; // channels in a V head, which is 0 for MLA
    Pairing pairing = Pairing::none;

    // The number of K channels, and of all channels, in a token's vector.
    size_t width_k() const { return size_t{n_heads} * head_k; }
    size_t width() const { return width_k() + size_t{n_heads} * head_v; }

    size_t n_parts() const { return head_v > 0 ? size_t{2} * n_heads : n_heads; }
    size_t part_size(size_t part) const { return part < n_heads ? head_k : head_v; }
    // Where a part starts in a token's vector.
    size_t part_offset(size_t part) const {
        if (part < n_heads) {
            return part * head_k;
        }
        return width_k() + (part - n_heads) * head_v;
    }
};

// The heads of one stage, and their place in the cache.
struct Slice : Heads {
    uint32_t layer = 0;
    uint32_t first_head = 0;
};

struct Geometry {
    std::vector<Heads> layers;
    // Each layer is cut into this many stages, or into one for each head if it has fewer. More make a profile smaller.
    uint32_t n_slices = 1;
    // RoPE's angle for each pair of channels, in radians per position.
    std::vector<float> frequencies;

    size_t n_stages() const;
    Slice slice(size_t stage) const;
    // All of a layer's heads, however the layer is cut.
    Slice whole(size_t layer) const { return {layers[layer], static_cast<uint32_t>(layer), 0}; }
    // The width of the widest stage.
    size_t max_stage_width() const;
    // The number of values that one token has in all layers.
    size_t n_values() const;

    // Whether the kernels and the stored format can take heads of these sizes.
    bool is_supported() const;
    // Whether this geometry is supported, and `kv` is made of its heads, in types that can be converted.
    bool fits(const state::Kv &kv) const;
    // Whether both have the same heads and frequencies. Pairings and slices may differ.
    bool resembles(const Geometry &other) const;

    void write(Writer &out) const;
    // Throws KVSEQ_ERR_FORMAT unless the bytes hold a supported geometry.
    static Geometry read(Reader &in);
};

} // namespace kvseq::codec
