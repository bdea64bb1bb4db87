// The trie around a path: its visit counts as probabilities, and the other ways that it could have gone.
#pragma once

#include "store/store.h"

namespace kvseq::store {

// The share of the root's visits that came this way, by the counts at each fork.
double probability(const Store &store, const Digest &root, const std::vector<Link> &path);

// The likeliest stored sequences that leave `match`, or that it is a delta of. None holds a delta or is worse than
// `worst`, and none goes much past position `most`.
std::vector<Match> neighbours(const Store &store, const Digest &root, const Match &match, Level worst, size_t most);

// A stretch of the trie, for drafting: a chunk's tokens, after all that lead up to them.
using Passage = std::function<void(const Tokens &tokens, size_t begin, double visits)>;
// Goes through the chunks under `root`, the most visited branches first, until it has had `most` tokens.
void each_passage(const Store &store, const Digest &root, size_t most, const Passage &passage);

} // namespace kvseq::store
