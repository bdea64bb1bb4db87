// One exchange with the shared store, under one timeout. Every method throws KVSEQ_ERR_IO once that has passed.
#pragma once

#include "base/clock.h"
#include "base/threads.h"
#include "options/store_options.h"

namespace kvseq {

class Transfer {
  public:
    // The default timeouts, in seconds: while a request waits, and for `push` and `pull`.
    static constexpr double kRequestTimeout = 10;
    static constexpr double kCommandTimeout = 3600;
    // Objects on their way at once. This hides the time of a round trip, and bounds memory.
    static constexpr size_t kMaxParallel = 8;

    // Throws KVSEQ_ERR_ARGUMENT if the options name no shared store. The exchange ends early if `*stop` becomes true.
    Transfer(const StoreOptions &options, double default_timeout, const std::atomic<bool> *stop = nullptr);

    // Threads may call these two at once. Returns nothing if there is no such object.
    std::optional<Bytes> get(const std::string &name);
    // Uploads the object unless the shared store has the same bytes under that name. So it mends a damaged one.
    void put_if_different(const std::string &name, Bytes content);

    // Calls task(0) to task(count - 1), up to kMaxParallel at a time.
    static void in_parallel(size_t count, const std::function<void(size_t)> &task);

    uint64_t bytes_sent() const { return bytes_sent_; }
    uint64_t bytes_received() const { return bytes_received_; }

  private:
    double seconds_left() const;

    const std::shared_ptr<const store::Remote> remote_;
    const Deadline timeout_;
    const std::atomic<bool> *const stop_;
    std::atomic<uint64_t> bytes_sent_{0};
    std::atomic<uint64_t> bytes_received_{0};
};

} // namespace kvseq
