// Codes token ids under a probabilistic trie of the stream's own past, in integers alone.
//
// The trie starts empty, and counts what followed each context of up to 16 tokens. A token is offered to its longest
// context first, and escapes to shorter ones (prediction by partial matching: Cleary and Witten, 1984). A token that
// the stream has not had yet goes to an overflow stream of plain bits.
//
// The decoder rebuilds the same trie, so the encoder has no free choice: docs/format.md fixes all of it, under
// "Coded tokens".
#pragma once

#include "base/bytes.h"

namespace kvseq::entropy {

// Throws KVSEQ_ERR_FORMAT unless every token lies in [0, 2^22).
Bytes encode_tokens(const Tokens &tokens);

// Throws KVSEQ_ERR_FORMAT if there are over `max_tokens`, and for most damage. Any bytes are safe to pass.
Tokens decode_tokens(View coded, size_t max_tokens);

} // namespace kvseq::entropy
