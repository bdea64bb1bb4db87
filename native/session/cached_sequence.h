// One sequence of one context, the target's or a draft model's, with the cache that a request uses for it.
#pragma once

#include "cache/save.h"
#include "session/services.h"

namespace kvseq {

struct CachedSequence {
    Engine &engine;
    Evaluator *evaluator; // only a draft model needs one
    SeqId id;
    std::shared_ptr<const PrefixCache> cache;
    // For a drafter that takes the target's hidden states (MTP, EAGLE), which only the target's own batches can fill.
    bool reads_target = false;
    // Those taken during the prefill. They wait for the save, since they hang from its chunks.
    std::vector<Checkpoint> checkpoints;

    size_t length() const { return engine.length(id); }
    size_t truncate(size_t n_tokens) const { return engine.truncate(id, n_tokens); }
};

} // namespace kvseq
