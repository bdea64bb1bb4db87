// Finds the attention sinks that come with a text, such as a doubled first token, an opening newline or an end-of-text
// token. Attending to a sink must add little, so in the deep layers its V is far smaller than its neighbours'.
#pragma once

#include "base/threads.h"
#include "codec/common/geometry.h"

namespace kvseq::codec::lossy {

// For each of positions [begin, end), whether its V is as small as a sink's in most of a sample of the deeper layers.
// This finds no sink in an MLA cache, which has no V, nor where nearly every position is a sink.
std::vector<bool> detect_sinks(const state::Kv &kv, const Geometry &geometry, uint32_t begin, uint32_t end, Pool &pool);

} // namespace kvseq::codec::lossy
