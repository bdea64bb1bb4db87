// Listing what a store holds. Unlike a lookup, a listing takes time in proportion to the store's size.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "store/index.h"
#include "store/match.h"
#include "store/store.h"

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kvseq::store {

// A stored prompt, as the user sees it. It ends at a record that no other continues, or at one that is pinned.
struct Entry {
    // The record at which the entry ends. Its id is the entry's id.
    Row last;
    Digest root;
    // The chunks from the root, followed by `last` if that is a checkpoint.
    std::vector<Link> path;
    // The size of all the files on the path, including those that other entries share.
    uint64_t bytes = 0;
};

// What some chunks and checkpoints count against the cap.
struct TierBytes {
    uint64_t raw = 0;
    uint64_t compressed = 0;
};

struct Inventory {
    std::vector<Entry> entries; // the most recently used first
    std::vector<Row> conversations;
    std::map<std::string, double> numbers; // Index::numbers()
    uint64_t usage = 0;                    // Config::usage()
    uint64_t capacity = 0;                 // Config::capacity()

    uint64_t raw_tier_bytes = 0;
    uint64_t max_raw_tier_bytes = 0;
    std::map<Digest, TierBytes> bytes_by_root;

    // These are totals over the chunks and the checkpoints.
    uint64_t n_chunks = 0;
    uint64_t n_tokens = 0;
    uint64_t coded_bytes = 0;
    uint64_t raw_bytes = 0;
    // What `raw_bytes` would be if the entries shared no prefixes.
    uint64_t unshared_bytes = 0;
};

Inventory take_inventory(const Store &store);

// Returns the tokens along a path. If one of its records has gone or cannot be read, they stop before that record.
// For a path that does not start at the root, pass the `tokens` before it.
Tokens tokens_of(const Store &store, const std::vector<Link> &path, Tokens tokens = {});

// Returns the chunk, checkpoint or conversation whose id starts with the hexadecimal digits `prefix`. Throws
// KVSEQ_ERR_ARGUMENT unless there is exactly one.
Row find_entry(const Store &store, const std::string &prefix);

} // namespace kvseq::store
