// Reusing the stored KV after a short edit. That KV never saw the edit, so this is approximate: the host
// evaluates the edit and a margin after it, and the margin shows whether the edit matters.
#pragma once

#include "cache/restore.h"

namespace kvseq {

struct Edit {
    store::Match base;
    Tokens base_tokens;
    int64_t shift = 0; // from a position of the prompt to its twin in the base
    size_t margin = 0; // where the two realign
    size_t stop = 0;   // the host evaluates up to here,
    size_t end = 0;    // and the base supplies the rest, up to here

    // For a prompt of which the sequence holds `n_held` tokens.
    static std::optional<Edit> find(const PrefixCache &cache, const Tokens &prompt, size_t n_held);
    // Call when the sequence holds `stop` tokens. The result supplies those up to `end`, or none if the edit matters.
    Source splice(std::shared_ptr<const PrefixCache> cache, const Memory &memory, int32_t sequence,
                  const Tokens &prompt) const;
};

} // namespace kvseq
