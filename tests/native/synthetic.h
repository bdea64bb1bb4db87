// States and profiles made up from a seed, for what needs no model or is too long for one.
#pragma once

#include "check.h"
#include "codec/container.h"
#include "codec/design.h"

namespace kvseq::test {

struct Synthetic {
    codec::Geometry geometry;
    state::Layout layout;
    state::Built built;

    // Each value is its channel's mean, plus its token's share, plus noise, and K is then turned by RoPE.
    Synthetic(uint32_t n_tokens, bool transposed = false, uint32_t n_layers = 3, uint32_t n_heads = 3,
              uint32_t head = 16);

    const Tokens &tokens() const { return layout.head.tokens; }
    codec::Recipe recipe(Level level, bool calibrated, const codec::Design &design = {2, 16}) const;
    // The state's bytes, followed by its last `size` positions again as a sliding window.
    Bytes with_window(uint32_t size) const;
    // Decodes into a state that is laid out like this one.
    state::Built decode(const std::vector<codec::Piece> &pieces, const codec::Recipe &recipe, int n_threads = 2) const;
};

// The root-mean-square difference over positions [first, last).
double distance(const state::Kv &a, const state::Kv &b, size_t first, size_t last);

std::vector<codec::Piece> pieces_of(const std::vector<codec::Coded> &chunks);

} // namespace kvseq::test
