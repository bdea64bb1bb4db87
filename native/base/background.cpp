#include "base/background.h"

namespace kvseq {

void Background::launch(std::packaged_task<void()> task) const {
    const std::scoped_lock lock(count_->mutex);
    std::thread([count = count_, task = std::move(task)]() mutable {
        task();
        task = {};
        const std::scoped_lock ending(count->mutex);
        --count->running;
        count->changed.notify_all();
    }).detach();
    ++count_->running;
}

void Background::wait(double seconds) const {
    std::unique_lock lock(count_->mutex);
    count_->changed.wait_for(lock, as_duration(seconds), [&] { return count_->running == 0; });
}

} // namespace kvseq
