// Decides which of a conversation's checkpoints to keep. One checkpoint can be larger than all the chunks of many
// turns, so each conversation has a budget for them. The two rules here apply both to the stored checkpoints and to
// those that deferred.h holds in memory.
#pragma once

#include "store/match.h"
#include "store/store.h"

#include <cstdint>
#include <functional>

namespace kvseq::store {

// The budget of one conversation.
constexpr size_t kMaxCheckpoints = 8;
constexpr uint64_t kMaxCheckpointBytes = 512'000'000;

// Returns whether so many checkpoints, of so many bytes in all, are more than one conversation may keep.
inline bool exceeds_checkpoint_budget(size_t count, uint64_t bytes) {
    return count > kMaxCheckpoints || bytes > kMaxCheckpointBytes;
}

// A turn leaves up to this many checkpoints: before the last message, before the answer, before the last token, and at
// the end.
constexpr size_t kCheckpointsPerTurn = 4;

// Returns whether a conversation's next turn may well start from its checkpoint at `position`, which is then kept
// whatever the budget. That holds for the checkpoints of the latest turn, and for the one at the end of the user's last
// message. `n_later` is how many checkpoints the conversation has after this one.
inline bool is_needed_by_next_turn(uint32_t position, size_t n_later, uint32_t last_user_end) {
    return n_later < kCheckpointsPerTurn || position == last_user_end;
}

// Says where the messages along a path lie.
struct MessageBoundaries {
    // A branch that leaves the path at this position or later may be an answer that the path has replaced. It is taken
    // to be one if no message ends in it before its last token.
    uint32_t answer = 0;
    // Where the user's last message ends, or 0 if that is not known. Once another message follows, a chat template may
    // render all that comes after this position differently.
    uint32_t last_user_end = 0;
    // Returns whether a token ends a message. If this is empty, no branch is taken to be a replaced answer.
    std::function<bool(int32_t)> ends_message;
};

// Erases checkpoints along a path that has just grown, until they are within the budget. It always keeps:
//   - the first one,
//   - those that is_needed_by_next_turn(),
//   - those that are pinned, and those from which another conversation forks. These two kinds do not count against the
//     budget.
// Among the others, it first erases the one that leaves the smallest gap for its distance from the path's end.
//
// It also erases the unpinned checkpoints in any answer that the path has replaced.
void thin_checkpoints(const Store &store, const Match &match, const MessageBoundaries &turns);

} // namespace kvseq::store
