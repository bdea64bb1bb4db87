// Stores the KV that a host computed on approximate KV, in the approximate trie. This runs on the save queue's thread.
//
// The spans that were reused are stored already. So only the runs of new tokens are written, each as a piece that a
// later prompt can find as a span. A run that follows a span of a piece continues that piece, and so a chat stays one
// piece as it grows. Any other starts a new one, with a margin of the tokens before it. No KV is ever coded twice.
#pragma once

#include "cache/save.h"
#include "cache/spans.h"

namespace kvseq {

// `save.attention` holds at least the positions from a margin before `first_new` on.
void write_pieces(const SpanSources &sources, const Save &save, size_t first_new, const std::atomic<bool> &stop);

} // namespace kvseq
