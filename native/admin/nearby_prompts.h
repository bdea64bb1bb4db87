// Finds the stored prompts that leave a prompt at about one place.
#pragma once

#include "store/store.h"

#include <vector>

namespace kvseq {

struct NearbyPrompt {
    size_t fork = 0; // how many tokens it shares with the prompt
    Tokens rest;     // its tokens from there on; never empty
};

// Returns some stored prompts under `root` that leave `tokens` at or near `position`, which `match` must reach. Those
// that leave at `position` come first.
//
// The place is not exact, since two timestamps share more or less of their start.
std::vector<NearbyPrompt> prompts_forking_near(const store::Store &store, const Digest &root, const store::Match &match,
                                               const Tokens &tokens, size_t position);

} // namespace kvseq
