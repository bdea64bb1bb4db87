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

} // namespace kvseq
