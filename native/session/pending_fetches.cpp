#include "session/pending_fetches.h"

#include "remote/fetch.h"

namespace kvseq {

std::optional<PendingFetches::Fetch> PendingFetches::start(const std::shared_ptr<const PrefixCache> &cache,
                                                           const Prompt &prompt, size_t n_known) {
    const bool is_stalled = abandoned_ && !is_ready(*abandoned_);
    if (is_stalled || !is_worth_fetching(cache->resources(), prompt, n_known)) {
        return std::nullopt;
    }
    fetches_.remove_if([](const Fetch &fetch) { return is_ready(fetch); });
    const auto work = [cache, prompt, n_known] { fetch_for_request(*cache, prompt, n_known); };
    return fetches_.emplace_back(cache->resources().background.start(work));
}

void PendingFetches::wait_for_all() const {
    for (const Fetch &fetch : fetches_) {
        fetch.wait();
    }
}

} // namespace kvseq
