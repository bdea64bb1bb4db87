// How near to a prompt's end restored KV may reach. codec/lossy/encoder/ends.h gives the reason for a limit.
#pragma once

#include "store/store.h"

namespace kvseq {

// Returns how many tokens of a prompt of `n_prompt` may come from `match`, its stored prefix, within the level's
// promise. This reads the chunks that hold the prompt's last tokens.
size_t restore_limit(const store::Store &store, const store::Match &match, uint32_t n_prompt);

} // namespace kvseq
