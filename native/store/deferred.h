// Checkpoints that wait in memory. Those of a long conversation are soon thinned away, and writing each would wear
// the disk for nothing. They are restored from here, and go to the store at a flush or when there are too many.
#pragma once

#include "store/store.h"

#include <list>

namespace kvseq::store {

// Tokens. A checkpoint that follows a stored one more closely spares too little prefill to be worth a write.
constexpr uint32_t kLeastCheckpointGap = 128;

// Whether a checkpoint at the end of that path may wait: thinning would drop another for it, and a crash would lose
// only a small part of the conversation.
bool may_defer(const Store &store, const Match &path, const Record &checkpoint);

// Any thread may look, and one at a time may change them.
class DeferredCheckpoints {
  public:
    struct Checkpoint {
        std::shared_ptr<const Record> record;
        Digest key; // its prefix_key()
        Match path;
    };
    struct Conversation {
        Digest root;
        Tokens tokens;
        size_t n_settled = 0; // its next turn will start with this many of the tokens
        uint32_t last_user_end = 0;
        std::vector<Checkpoint> checkpoints; // by position
    };

    // It takes the place of its earlier turns, and keeps those of their checkpoints that thinning would.
    void add(const Store &store, Conversation conversation);
    // The last one along a path.
    std::optional<Row> last_on(const Match &path) const;
    // Null if it is not here.
    std::shared_ptr<const Record> find(const Digest &id) const;
    // Stores enough of them that none lies `least_gap` tokens past a stored one. The others stay.
    void write(const Store &store, uint32_t least_gap);

  private:
    void write(const Store &store, Conversation &conversation, uint32_t least_gap);
    uint64_t bytes() const;

    mutable std::mutex mutex_;
    std::list<Conversation> conversations_; // the oldest first
};

} // namespace kvseq::store
