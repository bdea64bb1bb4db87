// The decoding side of reusing a span: its stored KV, with the keys rotated to the span's positions in the prompt.
#pragma once

#include "cache/restore.h"
#include "cache/spans.h"

namespace kvseq {

// Copies `count` positions of the cache's KV to other positions. Returns false, and copies nothing, if the cache has no
// lossy codec, and so no knowledge of where RoPE acts. Both states need their converter.
bool move_kv(const PrefixCache &cache, const state::Kv &from, size_t from_first, const state::Kv &to, size_t to_first,
             size_t count, Pool &pool);

// Call this when the sequence holds the prompt's tokens before the span.
RestoreSource moved_span(const Span &span, const Tokens &prompt, const Engine &engine, SeqId sequence);

} // namespace kvseq
