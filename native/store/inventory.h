// Looking through a store and tidying it. Unlike lookups, these take time in proportion to its size.
#pragma once

#include "store/store.h"

namespace kvseq::store {

// A stored prompt: a record that no other continues, or that is pinned.
struct Entry {
    Row last;
    Digest root;
    std::vector<Link> path;
    uint64_t bytes = 0; // of the whole path, shared or not
};

struct Inventory {
    std::vector<Entry> entries; // last used first
    std::vector<Row> conversations;
    std::map<std::string, double> numbers;
    uint64_t usage = 0, capacity = 0;
    uint64_t n_chunks = 0, n_tokens = 0;
    uint64_t coded_bytes = 0, raw_bytes = 0;
    uint64_t unshared_bytes = 0; // raw, had every entry been kept whole
};

Inventory take_inventory(const Store &store);

// The tokens along a path; fewer if a record has gone.
Tokens tokens_of(const Store &store, const std::vector<Link> &path);

// The one record whose id starts with `prefix`. Throws KVSEQ_ERR_ARGUMENT for none or several.
Row find_entry(const Store &store, const std::string &prefix);

void pin(const Store &store, const Digest &id, bool pinned);

// Gives the payload of a chunk's first `count` tokens, which must decode to the same values as before.
using Shorten = std::function<Bytes(const Record &record, uint32_t count)>;

// Cuts a chunk down to its first `count` tokens.
void cut(Record &record, uint32_t count, const Shorten &shorten);

// Removes all that continues record `id` from position `from` on, and then every earlier token that
// no other entry uses. Deltas from those tokens go too, since they hold nearly the same. Returns how many records were
// erased or shortened.
size_t remove(const Store &store, const Digest &id, uint32_t from, const Shorten &shorten);

// Removes every record, and the statistics. Returns how many records there were.
size_t purge(const Store &store);

// Removes the records that were coded with a profile, and all that needs them. Returns how many that was.
size_t remove_with_profile(const Store &store, const Digest &profile);

struct Verdict : Findings {
    size_t n_records = 0;
};

// Reads and checks every record in full, and removes the damaged.
Verdict verify(const Store &store, const Check &check);

} // namespace kvseq::store
