// The host's side of a save: copies what is not yet stored out of a sequence, and queues it for cache/save.h.
#pragma once

#include "base/clock.h"
#include "session/cached_sequence.h"

namespace kvseq {

// `save` has its tokens, its checkpoints and what is known of its messages, and this adds the state. If earlier saves
// hold too much memory, it waits up to `save_wait_seconds(n)` for them, where n tokens are new, and then stores
// nothing.
void queue_save(Save save, const CachedSequence &sequence, SessionServices &services,
                const std::function<double(size_t)> &save_wait_seconds, const Deadline &deadline);

// Does the same for a sequence that holds approximate KV, whose tokens from `first_new` on may not be stored yet.
void queue_pieces(const Tokens &tokens, size_t first_new, const CachedSequence &sequence,
                  const std::shared_ptr<const PrefixCache> &approximate_cache, SessionServices &services);

} // namespace kvseq
