// The store's size on disk, for a host's metrics, which must not hang with the disk.
#pragma once

#include "cache/resources.h"

namespace kvseq {

// Any thread may use it.
class StoreSize {
  public:
    // Returns the last answer if the disk is slow to tell.
    uint64_t read(const CacheResources &resources);

  private:
    std::mutex mutex_;
    std::future<uint64_t> reading_;
    uint64_t last_size_ = 0;
};

} // namespace kvseq
