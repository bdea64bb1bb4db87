// A draft model's stored KV, which a cache may predict the target's from. Such a chunk's base is the draft's
// chunk that holds its last position, so it is evicted and removed as a delta is.
#pragma once

#include "cache/prefix_cache.h"

namespace kvseq {

// The f16 cache that a profile's draft maps read.
state::Shape draft_shape(const codec::Profile &profile);

// The draft's positions under these chunks of the target, which follow one another. Of each, this reads the base,
// begin and end. Throws KVSEQ_ERR_FORMAT if the draft's chunks have gone.
state::Built reconstruct_draft(const PrefixCache &cache, const codec::Profile &profile,
                               const std::vector<store::Link> &chunks, const Tokens &tokens, Pool &pool,
                               const std::atomic<bool> &stop);

} // namespace kvseq
