// Which records the requests have used, for eviction, and the requests' own records and counters. They are kept in
// memory until a request ends, so that they cost a first token nothing.
#pragma once

#include "cache/prefix_cache.h"
#include "store/raw_tier.h"

namespace kvseq {

class AccessLog {
  public:
    // Takes a complete record: see cache/request_log.h.
    void add_request(const Json &record);
    // These count a visit to the records that a lookup found, or to those along a path.
    void add_visit(const CacheHit &hit);
    void add_visit(const store::Match &path);

    // Has the raw tier step aside: see store::note_slow_disk().
    void add_slow_disk(const store::Config &config) { visits_.push_back(store::note_slow_disk(config)); }

    size_t size() const { return visits_.size(); }
    // Returns all that was added, and forgets it.
    std::vector<store::Visit> take();

  private:
    std::vector<store::Visit> visits_;
};

} // namespace kvseq
