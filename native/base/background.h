// Threads that their caller can abandon. A system call on a stalled disk cannot be interrupted, so code that must keep
// a time limit makes such calls on one of these threads.
#pragma once

#include "base/clock.h"
#include "base/threads.h"

#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>
#include <utility>

namespace kvseq {

// Starts detached threads, and counts those that are still running. Threads may share one Background.
class Background {
  public:
    // Runs `work` on a new thread, and returns a future of its result. Neither the future nor the Background waits for
    // the thread when it is destroyed, so `work` must own all that it uses.
    template <class Work> auto start(Work work) const {
        using Result = decltype(work());
        std::packaged_task<Result()> task([work = std::move(work)]() mutable {
            // The local variable frees what the work owns before the future becomes ready.
            Work owned = std::move(work);
            return owned();
        });
        std::future<Result> result = task.get_future();
        launch(std::packaged_task<void()>(std::move(task)));
        return result;
    }

    // Waits up to `seconds` for all the work that was started.
    void wait(double seconds) const;

  private:
    // The threads share ownership of this, because they may outlive the Background.
    struct Counter {
        std::mutex mutex;
        std::condition_variable changed;
        size_t n_running = 0;
    };

    void launch(std::packaged_task<void()> task) const;

    std::shared_ptr<Counter> counter_ = std::make_shared<Counter>();
};

// Waits up to `seconds` for a future, and returns whether it is ready.
template <class Future> bool is_ready(const Future &future, double seconds = 0) {
    return future.wait_for(as_duration(seconds)) == std::future_status::ready;
}

} // namespace kvseq
