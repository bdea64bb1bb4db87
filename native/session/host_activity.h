// Tells the thread that does a session's idle work when it may run.
#pragma once

#include "base/clock.h"

#include <condition_variable>
#include <mutex>
#include <optional>

namespace kvseq {

// Threads may share one. The host starts out busy.
class HostActivity {
  public:
    // All are in seconds.
    struct Times {
        double idle_after = 3;   // A shorter gap is only the one between two tokens, or two requests.
        double max_pause = 120;  // After this, paused work gives up its memory. It resumes from the disk.
        double look_again = 300; // Chunks grow cold, and other processes add some.
    };

    explicit HostActivity(Times times) : times_(times) {}

    void set_idle(bool is_idle);
    // Says that the store has changed, so that there may be work.
    void note_change();
    void close();

    // Waits until the host is idle and there may be work. Returns false once this is closed.
    bool wait_for_work();
    // Waits until the host is idle. Throws KVSEQ_ERR_CANCELLED if that takes too long, or once this is closed.
    void pause_while_busy();

  private:
    // Returns false if this is closed, or the deadline passes first.
    bool wait_until_idle(std::unique_lock<std::mutex> &lock, const Deadline &deadline);

    const Times times_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::optional<Stopwatch> idle_for_; // nothing while the host is busy
    bool may_have_work_ = true;
    bool is_closed_ = false;
};

} // namespace kvseq
