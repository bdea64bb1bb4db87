// Checkpoints that wait in memory before they are stored.
//
// Once a conversation has used up its budget of checkpoints, most new ones are thinned away a turn or two later.
// Writing each of them would wear the disk for nothing. So they are held here, and restored from here. They go to the
// store when the host flushes, or when too many are held.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "store/index.h"
#include "store/match.h"
#include "store/record.h"
#include "store/store.h"

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace kvseq::store {

// A checkpoint that lies fewer tokens than this after a stored one saves too little prefill to be worth a write.
constexpr uint32_t kMinCheckpointGap = 128;

// Returns whether a new checkpoint at the end of `path` may wait in memory. It may if storing it would exceed the
// conversation's budget, and if a stored one is so near that a crash would lose only a small part of the conversation.
bool may_defer(const Store &store, const Match &path, const Record &checkpoint);

// Any thread may call last_on() and find() at any time. Only one thread at a time may call add() or write().
class DeferredCheckpoints {
  public:
    struct Checkpoint {
        std::shared_ptr<const Record> record;
        Digest key; // the prefix_key() of its position
        Match path; // the chunks that lead up to it
    };

    struct Conversation {
        Digest root;
        Tokens tokens;
        // The conversation's next turn will start with this many of the tokens. It may replace the others.
        size_t n_settled = 0;
        // This is as in MessageBoundaries.
        uint32_t last_user_end = 0;
        // These are in order of position.
        std::vector<Checkpoint> checkpoints;
    };

    // Holds a conversation's latest turn. It replaces the earlier turns of the same conversation, and takes over those
    // of their checkpoints that the next turn may still need. If too much is then held, the oldest conversations are
    // written to the store and forgotten.
    void add(const Store &store, Conversation conversation);

    // Returns the size of all that are held. Only the thread that makes changes may call this.
    uint64_t bytes() const;

    // Returns the last checkpoint along a path, among those that are held here.
    std::optional<Row> last_on(const Match &path) const;

    // Returns a checkpoint's record, or null if it is not held here.
    std::shared_ptr<const Record> find(const Digest &id) const;

    // Stores enough of the checkpoints that each of the others lies fewer than `min_gap` tokens after a stored one. The
    // others stay here, and so do any that the store refuses.
    void write(const Store &store, uint32_t min_gap);

  private:
    void take_over_earlier_turns(Conversation &conversation);
    bool holds_too_much() const;
    Conversation pop_oldest();
    void write_conversation(const Store &store, Conversation &conversation, uint32_t min_gap);

    // The thread that makes changes holds the mutex while it does. It needs no mutex to read.
    mutable std::mutex mutex_;
    std::list<Conversation> conversations_; // the oldest first
};

} // namespace kvseq::store
