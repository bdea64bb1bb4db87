// The decoding side of restoring a cache hit.
#pragma once

#include "cache/prefix_cache.h"
#include "cache/restore.h"
#include "engine/prompt.h"

namespace kvseq {

// `hit` must have more of the prompt than the `n_held` tokens that the engine's sequence holds.
RestoreSource stored_prefix(std::shared_ptr<const PrefixCache> cache, const CacheHit &hit, const Prompt &prompt,
                            const Engine &engine, SeqId sequence, size_t n_held);

// The work of decoding the `missing` positions for that engine, in tokens.
double decoding_work(const Engine &engine, Range missing);

} // namespace kvseq
