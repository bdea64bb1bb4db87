// Keeps a conversation's checkpoints within a budget. One can outweigh all the chunks of many turns.
#pragma once

#include "store/store.h"

namespace kvseq::store {

// Thins those along a path that has just grown. It keeps the first, the newest, pinned ones, and those that
// another conversation forks from; of the rest it keeps what leaves the gaps smallest for their age.
// It also drops those in an answer that the path has replaced: a branch from position `answer` on, in
// which no message ends before the last token.
void thin_checkpoints(const Store &store, const Match &match, uint32_t answer,
                      const std::function<bool(int32_t)> &ends_message);

} // namespace kvseq::store
