// Appends the records of one save to the trie, while other threads and processes may be changing it.
#pragma once

#include "cache/compaction.h"
#include "cache/save.h"

namespace kvseq {

// It borrows its arguments.
class RecordWriter {
  public:
    // Records that follow one another, each the child of the one before.
    using Records = std::vector<store::Record>;
    // Makes the records that come next, after what is stored under that root now; none if nothing is left to store.
    using NextRecords = std::function<Records(const Digest &root)>;

    // Each retry means that another writer changed the path meanwhile.
    static constexpr int kMaxRetries = 4;

    RecordWriter(const PrefixCache &cache, const Save &save, Pool &pool, const std::atomic<bool> &stop);

    const PrefixCache &cache() const { return cache_; }
    const Save &save() const { return save_; }
    const std::atomic<bool> &stop() const { return stop_; }
    // The cache's store, whose waits for the lock end when the save is stopped.
    const store::Store &store() const { return store_; }
    const Compactor &compactor() const { return compactor_; }
    // Whether new chunks may be raw. That ends once the tier has refused one.
    bool may_store_raw() const { return may_store_raw_; }
    // Whether new chunks may be coded against another entry, or against a draft model's KV.
    bool may_use_bases() const { return may_use_bases_; }

    // Stores what `next` makes, until that is nothing, or is a checkpoint, or reaches the end of the save's tokens.
    // Throws if the store has no room.
    void append_all(const NextRecords &next);

    // What is stored of `tokens`. Throws KVSEQ_ERR_IO if the path stops at a record that cannot be read now: that may
    // be readable later, so its tokens must not be stored a second time.
    store::Match stored_path(const Digest &root, const Tokens &tokens) const;
    // Completes the header of a record for positions [begin, end) of the save's tokens, and names it.
    void place(store::Record &record, const Digest &parent, uint32_t begin, uint32_t end) const;
    // The store::prefix_key() of the save's first `n_tokens`.
    Digest key_at(size_t n_tokens) const;

  private:
    store::Store::Outcome make_room_and_append(const store::RecordChain &offer) const;
    std::vector<Digest> keys_from(size_t first) const;

    const PrefixCache &cache_;
    const Save &save_;
    const std::atomic<bool> &stop_;
    const store::Store store_;
    const Compactor compactor_;
    bool may_store_raw_;
    bool may_use_bases_;
    uint64_t bytes_written_ = 0;
};

// The record that a new one at the end of `path` hangs from.
inline Digest parent_after(const Digest &root, const store::Match &path) {
    return path.path.empty() ? root : path.path.back().id;
}

} // namespace kvseq
