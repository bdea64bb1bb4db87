// The decoding side of restoring a cache hit.
#pragma once

#include "cache/prefix_cache.h"
#include "cache/restore.h"
#include "engine/prompt.h"

namespace kvseq {

// Any context or sequence may have made a checkpoint. This lays out its sliding window as `window` is, for `sequence`.
Buffer<uint8_t> lay_out_window(View checkpoint, const state::Layout &window, SeqId sequence, const Tokens &tokens);

// `hit` must have more of the prompt than the `n_held` tokens that the engine's sequence holds.
RestoreSource stored_prefix(std::shared_ptr<const PrefixCache> cache, const CacheHit &hit, const Prompt &prompt,
                            const Engine &engine, SeqId sequence, size_t n_held);

// The work of a restore, in tokens of each kind of chunk.
struct DecodingWork {
    double compressed = 0;
    double raw = 0;
};

// The work of restoring the `missing` positions of a path to that engine.
DecodingWork decoding_work(const Engine &engine, const store::Match &path, Range missing);

} // namespace kvseq
