// Chooses which of the raw tier's tokens to calibrate on.
//
// Fitting needs documents of one length, and prompts come in all lengths, and share their starts. So a document is put
// together from passages of stored prompts, each token of the trie at most once, with their keys turned to their new
// positions. It starts with the attention sinks of its first passage's prompt.
#pragma once

#include "store/store.h"

namespace kvseq::calibrate {

// Positions [first, last) of the path that leads to a chunk.
struct Passage {
    Digest chunk;
    uint32_t first = 0;
    uint32_t last = 0;

    uint32_t size() const { return last - first; }
};

// After the sinks, its passages have the prefix's other tokens, and then kNextTokens more.
using DocumentPlan = std::vector<Passage>;

struct Sample {
    uint32_t n_prefix = 0;
    // No prompt has passages in both, apart from those that it shares with others.
    std::vector<DocumentPlan> fitted;
    std::vector<DocumentPlan> held_out;

    std::vector<Passage> all_passages() const;
    // Whether all of its passages are still raw.
    bool is_intact(const store::Store &store) const;

    // These convert to and from the form that a workspace keeps.
    Bytes write() const;
    static Sample read(View bytes);
};

// Returns how many tokens the smallest sample with such prefixes has.
size_t min_sample_tokens(uint32_t n_prefix);

// Prefers the chunks that were used last. Returns nothing unless they have enough text that does not repeat, from at
// least three prompts, with at least `min_distinct_tokens` different tokens.
std::optional<Sample> choose_sample(const store::Store &store, const std::vector<store::Row> &raw_chunks,
                                    uint32_t n_prefix, size_t min_distinct_tokens);

} // namespace kvseq::calibrate
