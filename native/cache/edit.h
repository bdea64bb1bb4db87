// Reusing the stored KV that follows a short edit. That KV never saw the edit, so this is approximate. The host
// evaluates the edit and a margin after it, and the margin's KV shows whether the edit matters.
//
//     prompt:   | shared prefix | edit | margin | reused from the original | tail |
//                                      ^        ^                          ^
//                           margin_begin        reused.first               reused.last
#pragma once

#include "cache/prefix_cache.h"
#include "cache/restore.h"
#include "engine/prompt.h"

namespace kvseq {

struct Edit {
    // The stored prompt that was edited.
    store::Match original;
    Tokens original_tokens;
    int64_t shift = 0; // from a position of the prompt, after the edit, to the same token's in the original

    // Positions of the prompt.
    size_t margin_begin = 0;
    Range reused;
};

// The edit that would reuse the most tokens, for a sequence that holds the prompt's first `n_held`.
std::optional<Edit> find_edit(const PrefixCache &cache, const Prompt &prompt, size_t n_held);

// Call this when the sequence holds the tokens before `edit.reused`. The source supplies those of `edit.reused`, or
// none if the edit matters.
RestoreSource reused_after_edit(std::shared_ptr<const PrefixCache> cache, const Edit &edit, const Prompt &prompt,
                                const Engine &engine, SeqId sequence);

} // namespace kvseq
