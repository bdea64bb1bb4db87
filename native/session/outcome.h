// What the cache did for one prompt, and why it did no more.
#pragma once

#include "cache/prefix_cache.h"
#include "cache/request_log.h"

namespace kvseq {

// Where a prompt leaves the trie.
struct Fork {
    Digest root;                   // zero if the identity has none yet
    Digest parent;                 // the last chunk that the prompt follows, or else the root
    Digest branch;                 // the edge_key() by which the prompt goes on from there; zero if all of it is stored
    size_t position = 0;           // how many of its tokens are stored
    bool has_other_branch = false; // whether a stored prompt goes on from there with another token

    // `hit` is the cache's lookup of `tokens`. This reads the store.
    static Fork of(const PrefixCache &cache, const Tokens &tokens, const CacheHit &hit);
};

struct Outcome {
    size_t n_prompt = 0;
    size_t n_from_memory = 0; // tokens that the sequence had already, or was given by another
    size_t n_restored = 0;    // tokens that came from the store
    size_t n_approximate = 0; // of those two kinds together
    double seconds_saved = 0;
    const char *reason = reasons::kHit;
    Fork fork;

    // It takes all the other tokens to have been evaluated.
    Json record() const;
};

} // namespace kvseq
