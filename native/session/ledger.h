// What a cache's requests share.
#pragma once

#include "cache/messages.h"
#include "cache/prefix_cache.h"
#include "cache/save_queue.h"
#include "cache/timed_read.h"

namespace kvseq {

constexpr size_t kLeastTimedTokens = 128; // fewer are mostly overhead
// Seconds. A read that takes no longer than this may only have waited for a core.
constexpr double kLeastPatience = 0.5;

struct Ledger {
    // Seconds per token; 0 until measured, by this process or an earlier one.
    double prefill_cost = 0, restore_cost = 0;
    const double probe_cost;          // the same, in the probe's one small batch
    std::vector<store::Visit> visits; // written with the next save, so that they cost a first token nothing
    const Messages messages;
    SaveQueue queue;
    Reads reads;
    std::list<std::shared_future<void>> fetches; // from the shared store
    std::shared_future<void> slow_fetch;         // the last that a request gave up on

    Ledger(const CacheResources &resources, const StateFormat &probe, const llama_vocab *vocabulary,
           SaveQueue::Limits limits)
        : probe_cost(probe.seconds_per_token), messages(vocabulary), queue(limits, resources.background),
          reads(resources.background) {}

    double prefill_seconds(size_t n_tokens) const {
        return static_cast<double>(n_tokens) * (prefill_cost > 0 ? prefill_cost : probe_cost);
    }
    // How long a read may take that would spare prefilling those tokens.
    double patience(size_t n_tokens) const { return std::max(prefill_seconds(n_tokens), kLeastPatience); }
};

} // namespace kvseq
