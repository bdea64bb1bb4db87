// Threads that can be left behind. No call into a stalled disk can be interrupted, so whoever must keep a time
// limit makes such calls here.
#pragma once

#include "base/threads.h"

#include <future>
#include <memory>

namespace kvseq {

// Threads may share one. Neither it nor the futures that it returns wait when they are destroyed, so the work must
// own all that it uses.
class Background {
  public:
    template <class Work> auto start(Work work) const {
        std::packaged_task<decltype(work())()> task([work = std::move(work)]() mutable {
            return Work(std::move(work))(); // what it owns is freed before the result is ready
        });
        auto result = task.get_future();
        launch(std::packaged_task<void()>(std::move(task)));
        return result;
    }

    // Waits up to `seconds` for all the work that was started.
    void wait(double seconds) const;

  private:
    struct Count {
        std::mutex mutex;
        std::condition_variable changed;
        size_t running = 0;
    };

    void launch(std::packaged_task<void()> task) const;

    std::shared_ptr<Count> count_ = std::make_shared<Count>();
};

// Waits up to `seconds` for a future, and returns whether it is ready.
template <class Future> bool is_ready(const Future &future, double seconds = 0) {
    return future.wait_for(as_duration(seconds)) == std::future_status::ready;
}

} // namespace kvseq
