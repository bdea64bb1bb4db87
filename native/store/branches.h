// The trie around a path: its visit counts as probabilities, and the other ways that it could have gone.
#pragma once

#include "store/store.h"

namespace kvseq::store {

// The visit counts at every fork, read at once. That takes time in proportion to the store's size.
class Probabilities {
  public:
    explicit Probabilities(const Store &store);

    // The share of the root's visits that came this way.
    double of(const Digest &root, const std::vector<Link> &path) const;

  private:
    struct Node {
        double visits = 0;
        uint32_t end = 0;
        std::map<uint32_t, double> forks; // the visits of the chunks that hang from it, by position
    };

    double ways_from(const Digest &id, uint32_t position) const;

    std::map<Digest, Node> nodes_;
};

// The likeliest stored sequences that leave `match`, or that it is a delta of. None holds a delta or is worse than
// `worst`, and none goes much past position `most`.
std::vector<Match> neighbours(const Store &store, const Digest &root, const Match &match, Level worst, size_t most);

// A stretch of the trie, for drafting: a chunk's tokens, after all that lead up to them.
using Passage = std::function<void(const Tokens &tokens, size_t begin, double visits)>;
// Goes through the chunks under `root`, the most visited branches first, until it has had `most` tokens.
void each_passage(const Store &store, const Digest &root, size_t most, const Passage &passage);

} // namespace kvseq::store
