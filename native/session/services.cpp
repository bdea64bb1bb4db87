#include "session/services.h"

namespace kvseq {
namespace {

SaveQueue::Limits save_queue_limits(const Engine &engine) {
    constexpr size_t kMiB = size_t{1} << 20;
    if (engine.has_ranged_access()) {
        // This is the patched server. It serves other requests meanwhile, and had better spend memory than stall.
        return {/*soft=*/1024 * kMiB, /*hard=*/1024 * kMiB};
    }
    return {/*soft=*/16 * kMiB, /*hard=*/256 * kMiB};
}

} // namespace

SessionServices::SessionServices(const CacheResources &resources, const Engine &target,
                                 std::shared_ptr<const Tokenizer> vocabulary)
    : tokenizer(std::move(vocabulary)), message_ends(*tokenizer), costs(target.format().seconds_per_token),
      saves(save_queue_limits(target), resources.background), reads(resources.background) {}

} // namespace kvseq
