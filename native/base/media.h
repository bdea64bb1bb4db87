// Images and audio among tokens. A medium of n cells is n negative tokens, of which the first few spell its name.
#pragma once

#include "base/digest.h"

namespace kvseq {

// How many tokens a name takes. A medium with fewer cannot be told from others, and so cannot be stored.
constexpr size_t kNameTokens = 4;

// The tokens of the medium with that name. docs/format.md fixes them.
Tokens medium_tokens(const Digest &name, size_t n_tokens);

inline bool is_media(int32_t token) { return token < 0; }
// Small negative numbers, such as LLAMA_TOKEN_NULL, start none.
inline bool starts_medium(int32_t token) { return token < INT32_MIN / 2; }

// Where the first medium starts, or the number of tokens if there is none.
size_t first_medium(const Tokens &tokens);
// The start of the medium that a cut at `position` would split, or `position` if that would split none.
size_t outside_media(const Tokens &tokens, size_t position);

} // namespace kvseq
