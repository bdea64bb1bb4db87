// How the lossy codec sees a state: a chain of stages, each some KV heads of one layer, with every
// token a vector of those heads' K channels and then their V channels.
#pragma once

#include "state/kv.h"

namespace kvseq::codec {

// Which of a K head's channels RoPE turns together.
enum class Pairing : uint8_t { none, adjacent, halves };

struct Slice {
    uint32_t layer = 0, first_head = 0, n_heads = 0, head_k = 0, head_v = 0;

    size_t width_k() const { return size_t{n_heads} * head_k; }
    size_t width() const { return width_k() + size_t{n_heads} * head_v; }

    // K's heads come first, then V's.
    size_t n_parts() const { return size_t{2} * n_heads; }
    size_t part_size(size_t part) const { return part < n_heads ? head_k : head_v; }
    // Its place among all of a layer's parts.
    size_t head_of(size_t part, size_t layer_heads) const {
        return first_head + part % n_heads + part / n_heads * layer_heads;
    }
    size_t part_offset(size_t part) const {
        return part < n_heads ? part * head_k : width_k() + (part - n_heads) * head_v;
    }
};

struct Geometry {
    uint32_t n_layers = 0, n_heads = 0, head_k = 0, head_v = 0;
    uint32_t n_slices = 1;          // per layer; wide layers are cut, to keep a profile small
    std::vector<float> frequencies; // radians per position
    std::vector<Pairing> pairing;   // per layer; empty until detected

    size_t n_stages() const { return size_t{n_layers} * n_slices; }
    Slice slice(size_t stage) const;
    size_t widest() const;

    // Whether the kernels can take heads of this size, and `kv` has this shape.
    bool is_workable() const;
    bool fits(const state::Kv &kv) const;

    void write(Writer &out) const;
    static Geometry read(Reader &in);
};

} // namespace kvseq::codec
