#include "session/outcome.h"

#include "cache/counters.h"

namespace kvseq {

Fork Fork::of(const PrefixCache &cache, const Tokens &tokens, const CacheHit &hit) {
    Fork fork;
    const std::optional<Digest> root = cache.root().find(cache.store());
    if (!root) {
        return fork;
    }
    // A hit ends at a checkpoint, which the trie may go on from.
    const store::Match path =
        hit.length() == hit.n_in_trie ? hit.match : cache.match(*root, tokens, cache.chunk_level());
    fork.root = *root;
    fork.parent = path.path.empty() ? *root : path.path.back().id;
    fork.position = path.length();
    if (fork.position == tokens.size()) {
        return fork;
    }
    fork.branch = store::edge_key(fork.parent, path.length(), tokens[fork.position]);
    cache.store().query([&](store::Index &index) {
        const std::optional<store::Row> parent = index.find(fork.parent);
        fork.has_other_branch =
            (parent && parent->end > fork.position) || index.has_chunk_at(fork.parent, path.length());
    });
    return fork;
}

Json Outcome::record() const {
    Json record{{counters::kPromptTokens, n_prompt},
                {counters::kTokensFromMemory, n_from_memory},
                {counters::kTokensRestored, n_restored},
                {counters::kTokensEvaluated, n_prompt - n_from_memory - n_restored},
                {"tokens_approximate", n_approximate},
                {"prefill_seconds_saved", seconds_saved},
                {"reason", reason},
                {"position", fork.position}};
    if (fork.root) {
        record["root"] = fork.root.hex();
        record["parent"] = fork.parent.hex();
    }
    if (fork.branch) {
        record["branch"] = fork.branch.hex();
    }
    return record;
}

} // namespace kvseq
