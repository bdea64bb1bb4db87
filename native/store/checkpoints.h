// Keeps a conversation's checkpoints within a budget. One can outweigh all the chunks of many turns.
#pragma once

#include "store/store.h"

namespace kvseq::store {

// Of one conversation. The newest lie before the last message, before the answer, before the last token, and at the
// end.
constexpr size_t kNewestCheckpoints = 4, kMostCheckpoints = 8;
constexpr uint64_t kMostCheckpointBytes = 512'000'000;

// What thinning knows of a path's messages.
struct Turns {
    // A branch from this position on, in which no message ends before the last token, is an answer that was replaced.
    uint32_t answer = 0;
    // Where the last message of the user's ends, or 0. A template may render all after it anew, once another follows.
    uint32_t last_user_end = 0;
    std::function<bool(int32_t)> ends_message;
};

// Thins those along a path that has just grown. It keeps the first, the newest, pinned ones, those that another
// conversation forks from, and the one after the user's last message; of the rest it keeps what leaves the gaps
// smallest for their age. It also drops those in an answer that the path has replaced.
void thin_checkpoints(const Store &store, const Match &match, const Turns &turns);

} // namespace kvseq::store
