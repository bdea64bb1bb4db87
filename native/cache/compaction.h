// Compresses raw chunks, each at the level that it was saved for, and with its model's newest profile.
#pragma once

#include "cache/resources.h"
#include "store/raw_tier.h"

#include <functional>

namespace kvseq {

// Tokens that are encoded and written at a time. This bounds the working memory, and what is lost if the work is cut
// off. Fewer would weaken the quantizer's error feedback below what calibration measured.
constexpr size_t kBatchTokens = 2048;

// It borrows its arguments. A chunk that cannot be read is left, with a warning. The methods throw if the store cannot
// be written, and KVSEQ_ERR_CANCELLED soon after `stop` becomes true.
class Compactor {
  public:
    Compactor(CacheResources &resources, Pool &pool, const std::atomic<bool> &stop)
        : resources_(resources), store_(resources.store.until(stop)), pool_(pool), stop_(stop) {}

    // Compresses all of these chunks. `on_chunk`, if given, is told the size that each had while it was raw.
    void compress(std::vector<store::Row> chunks, const std::function<void(uint64_t)> &on_chunk = {}) const;

    // Compresses the coldest chunks of the store until `is_enough` holds of the tier, and returns whether it does.
    bool compress_until(const std::function<bool(const store::RawTier &)> &is_enough) const;
    // Compresses as many as it takes for other records of that size to evict nothing, which may be all.
    void make_room_for(uint64_t record_bytes) const;

  private:
    using Batch = std::vector<store::Row>; // each continues the one before from its end

    void compress_paths(std::vector<store::Row> chunks, double cold_before,
                        const std::function<bool(const Batch &)> &goes_on_after) const;
    std::vector<uint32_t> likely_ends(const std::vector<store::Row> &path) const;
    void compress_batch(const Batch &batch, const std::vector<uint32_t> &ends) const;

    CacheResources &resources_;
    const store::Store store_;
    Pool &pool_;
    const std::atomic<bool> &stop_;
};

} // namespace kvseq
