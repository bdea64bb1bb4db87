// Which records the requests have used, for eviction, and the counters that `kvseq cache stats` shows. They are kept in
// memory and written with the next save, so that they cost a first token nothing.
#pragma once

#include "cache/prefix_cache.h"
#include "store/raw_tier.h"

namespace kvseq {

// What the cache did for one prompt.
struct Outcome {
    size_t n_prompt = 0;
    size_t n_held = 0;     // tokens that the sequence had already
    size_t n_restored = 0; // tokens that came from the store
    double seconds_saved = 0;
};

class AccessLog {
  public:
    // Counts a hit or a miss, and a visit to the records that the lookup found.
    void add_request(const Outcome &outcome, const CacheHit &hit);
    // Counts tokens that were reused after an edit, and a visit to the prompt that they came from.
    void add_edit(const store::Match &original, size_t n_reused);
    // Counts a visit alone: for a draft model's records.
    void add_visit(const CacheHit &hit);

    // Has the raw tier step aside: see store::note_slow_disk().
    void add_slow_disk(const store::Config &config) { visits_.push_back(store::note_slow_disk(config)); }

    size_t size() const { return visits_.size(); }
    // Returns all that was added, and forgets it.
    std::vector<store::Visit> take();

  private:
    std::vector<store::Visit> visits_;
};

} // namespace kvseq
