// Some builds of llama.cpp rotate a quantized cache by a Hadamard transform, and do not say so in its state. This
// finds out from the values.
#pragma once

#include "model/facts.h"
#include "state/state.h"

namespace kvseq {

// `repeated` is the cache of one token, repeated a few dozen times. Returns nothing if its values do not tell.
std::optional<bool> is_rotated(const state::Parsed &repeated, const ModelFacts &facts);

// Gives the cache the block sizes that llama.cpp uses for its types, and for K heads of that size.
void mark_as_rotated(state::Parsed &cache, uint32_t head_k);

} // namespace kvseq
