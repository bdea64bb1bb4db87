// How the lossy codec sees a state: a chain of stages, each some KV heads of one layer, with every
// token a vector of those heads' K channels and then their V channels.
#pragma once

#include "state/kv.h"

namespace kvseq::codec {

// Which of a K head's channels RoPE turns together. They start the head, or for MLA end it. The numbers are stored.
enum class Pairing : uint8_t { none, adjacent, halves, adjacent_last, halves_last };

struct Heads {
    uint32_t n_heads = 0, head_k = 0, head_v = 0; // `head_v` is 0 for MLA
    Pairing pairing = Pairing::none;

    size_t width_k() const { return size_t{n_heads} * head_k; }
    size_t width() const { return width_k() + size_t{n_heads} * head_v; }
    // K's heads come first, then V's.
    size_t n_parts() const { return size_t{head_v ? 2U : 1U} * n_heads; }
    size_t part_size(size_t part) const { return part < n_heads ? head_k : head_v; }
    size_t part_offset(size_t part) const {
        return part < n_heads ? part * head_k : width_k() + (part - n_heads) * head_v;
    }
};

struct Slice : Heads {
    uint32_t layer = 0, first_head = 0;

    // Its place among all of a layer's parts.
    size_t head_of(size_t part, size_t layer_heads) const {
        return first_head + part % n_heads + part / n_heads * layer_heads;
    }
};

struct Geometry {
    std::vector<Heads> layers;
    uint32_t n_slices = 1;          // a layer is cut into this many, if it has the heads, to keep a profile small
    std::vector<float> frequencies; // radians per position

    size_t n_stages() const;
    Slice slice(size_t stage) const;
    Slice whole(size_t layer) const { return {layers[layer], static_cast<uint32_t>(layer), 0}; }
    size_t widest() const;
    size_t n_values() const; // of one token
    // Whether the kernels can take heads of this size, and `kv` has this shape.
    bool is_workable() const;
    bool fits(const state::Kv &kv) const;
    // Pairing and slices aside.
    bool resembles(const Geometry &other) const;

    void write(Writer &out) const;
    static Geometry read(Reader &in);
};

} // namespace kvseq::codec
