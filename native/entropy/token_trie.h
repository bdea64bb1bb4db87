// Codes token ids under a probabilistic trie of the stream's own past, in integers alone.
//
// The trie starts empty, and counts what followed each context of up to a few tokens. A token is offered
// to its longest known context first, and escapes to shorter ones (prediction by partial matching:
// Cleary and Witten, 1984). One that the stream has not had yet goes to an overflow stream of plain bits.
#pragma once

#include "base/bytes.h"

namespace kvseq::entropy {

// Tokens are not negative.
Bytes encode_tokens(const Tokens &tokens);
// Any bytes are safe to pass.
Tokens decode_tokens(View coded, size_t most);

} // namespace kvseq::entropy
