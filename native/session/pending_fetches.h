// A session's fetches from the shared store, each on its own thread.
#pragma once

#include "cache/prefix_cache.h"
#include "engine/prompt.h"

#include <list>

namespace kvseq {

class PendingFetches {
  public:
    using Fetch = std::shared_future<void>;

    // Starts to fetch what the shared store has of a prompt, past its first `n_known` tokens. Returns nothing if that
    // is not worth trying, or if a fetch that was abandoned is still running.
    std::optional<Fetch> start(const std::shared_ptr<const PrefixCache> &cache, const Prompt &prompt, size_t n_known);
    // The fetch goes on, for the sake of the next prompt, but no request waits for it.
    void abandon(const Fetch &fetch) { abandoned_ = fetch; }
    void wait_for_all() const;

  private:
    std::list<Fetch> fetches_;
    std::optional<Fetch> abandoned_;
};

} // namespace kvseq
