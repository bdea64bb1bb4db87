// Carries decoded state from a restore's decoding thread to the host's thread, one part at a time.
#pragma once

#include "base/clock.h"
#include "base/threads.h"
#include "engine/engine.h"

namespace kvseq {

class PartChannel {
  public:
    // ---- For the decoding thread ----

    // Returns once the host has taken the part. Throws KVSEQ_ERR_CANCELLED if the host has cancelled.
    void send(StatePart part);
    // There will be no more parts.
    void close();
    const std::atomic<bool> &cancelled() const { return is_cancelled_; }

    // ---- For the host's thread ----

    enum class Event : uint8_t {
        received,
        closed,
        timed_out, // the decoder has used up `timeout`
        none_yet,  // the deadline came first
    };
    // Waits for the next part, and moves it to `part`. `timeout` is for all parts together, in seconds. Only the
    // decoder's own time counts against it, and not the time that a part waits for the host.
    Event receive(std::optional<StatePart> &part, double timeout, const Deadline &deadline);
    void cancel();
    // The decoder's own time, for the parts that it has sent.
    double decode_seconds() const;

  private:
    mutable std::mutex mutex_;
    std::condition_variable changed_;
    std::optional<StatePart> waiting_;
    bool is_closed_ = false;
    std::atomic<bool> is_cancelled_{false};
    Stopwatch since_last_received_;
    double decode_seconds_ = 0;
};

} // namespace kvseq
