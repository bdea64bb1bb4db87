#include "session/store_size.h"

#include "cache/store_reads.h"

namespace kvseq {

uint64_t StoreSize::read(const CacheResources &resources) {
    const std::scoped_lock lock(mutex_);
    const bool is_stalled = reading_.valid() && !is_ready(reading_);
    if (is_stalled) {
        return last_size_;
    }
    reading_ = resources.background.start([store = resources.store] {
        uint64_t size = 0;
        store.query([&](store::Index &index) { size = store.config().usage(index); });
        return size;
    });
    if (is_ready(reading_, kMinReadTimeout)) {
        last_size_ = reading_.get();
    }
    return last_size_;
}

} // namespace kvseq
