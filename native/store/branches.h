// Questions about the branches of a trie: how likely a path is, which stored prompts lie near it, and which text is
// visited most.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "base/level.h"
#include "store/match.h"
#include "store/store.h"

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace kvseq::store {

// The visit counts of a store, read as the probabilities of the branches at each fork.
class Probabilities {
  public:
    // Reads all the counts at once, which takes time in proportion to the store's size.
    explicit Probabilities(const Store &store);

    // Returns the share of the visits to `root` that followed `path` to its end.
    double of(const Digest &root, const std::vector<Link> &path) const;

  private:
    // A root or a chunk.
    struct Node {
        double visits = 0;
        uint32_t end = 0;
        // The visits to the chunks that hang from this node, summed for each position at which they fork.
        std::map<uint32_t, double> visits_by_fork;
    };

    double visits_reaching(const Digest &id, uint32_t position) const;
    double share_following(const Link &link, const Link *next) const;

    std::map<Digest, Node> nodes_;
};

// Returns a few stored prompts under `root` that may be near-duplicates of the prompt that gave `match`. They are the
// most visited paths that fork from the match, and the paths on which its deltas are based. Those that share the most
// with the match come first.
//
// None of them holds a delta or a chunk that is worse than `worst`. Each ends, at the latest, with the first chunk that
// reaches `max_length`.
std::vector<Match> neighbours(const Store &store, const Digest &root, const Match &match, Level worst,
                              size_t max_length);

// A function that receives one chunk's tokens. `tokens` holds the whole prompt up to the chunk's end, and the chunk's
// own start at `begin`. `visits` is the chunk's decayed count of visits.
using ChunkCallback = std::function<void(const Tokens &tokens, size_t begin, double visits)>;

// Selects the most visited chunks under `root`, until they hold `max_tokens`. Then it calls `callback` for the root,
// with no tokens, and for each of those chunks, after its parent. This gives the text from which draft tokens are
// guessed.
void for_each_hot_chunk(const Store &store, const Digest &root, size_t max_tokens, const ChunkCallback &callback);

// Does the same for the chunks that were used last, and gives `callback` each chunk's row, without the root's.
void for_each_recent_chunk(const Store &store, const Digest &root, size_t max_tokens,
                           const std::function<void(const Tokens &tokens, const Row &chunk)> &callback);

} // namespace kvseq::store
