// Paths through the trie, which are what a lookup returns.
#pragma once

#include "base/digest.h"
#include "base/level.h"
#include "store/index.h"

#include <cstdint>
#include <vector>

namespace kvseq::store {

// One chunk on a path. The path uses its positions [begin, end). That can be less than the whole chunk, because a path
// may fork off, or stop, anywhere within one.
struct Link {
    Digest id;
    Digest profile;
    Digest base;
    Level level = Level::lossless;
    bool is_raw = false; // when the link was made; the chunk may have been compressed since
    uint32_t begin = 0;
    uint32_t end = 0;

    // Returns the link that uses a record up to position `end`.
    static Link from(const Row &row, uint32_t end);

    // Returns an empty link that stands for a root. Paths do not hold one, but walks along a path start from it.
    static Link at_root(const Digest &root);
};

// A stored prefix of a prompt.
struct Match {
    // The chunks in order from the root. Each link begins where the one before it ends.
    std::vector<Link> path;
    // True if the search met a record that it could not read. A later search may get further.
    bool met_unreadable = false;
    // count_compactions() when the search began.
    uint64_t n_compactions = 0;

    // Returns the length of the prefix in tokens.
    uint32_t length() const { return path.empty() ? 0 : path.back().end; }

    // Shortens the prefix to at most `max_length` tokens.
    void cut(uint32_t max_length);
};

// Returns the path from the root to position `end` of chunk `id`. It is empty if any part of it has gone.
Match path_to(Index &index, const Digest &id, uint32_t end);

} // namespace kvseq::store
