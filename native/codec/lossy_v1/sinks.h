// Attention sinks: positions on which most heads rest, so that an error there reaches every later token.
//
// The first position is nearly always one. Others come with the text: a first token that is doubled, an opening
// newline, an end-of-text token. Attending to a sink must add little, so its values are far smaller than their
// neighbours' in the deep layers, and that is how they are found.
#pragma once

#include "base/threads.h"
#include "codec/common/geometry.h"

namespace kvseq::codec {

// A flag for each of positions [begin, end). It finds none in a cache without values, or where they are the majority.
Bytes find_sinks(const Geometry &geometry, const state::Kv &kv, uint32_t begin, uint32_t end, Pool &pool);

} // namespace kvseq::codec
