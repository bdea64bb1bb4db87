#include "base/background.h"

#include "base/clock.h"

#include <thread>

namespace kvseq {

void Background::launch(std::packaged_task<void()> task) const {
    // The thread is counted only once it has started, since starting can throw. The lock keeps it from ending first.
    const std::scoped_lock lock(counter_->mutex);
    std::thread thread([counter = counter_, task = std::move(task)]() mutable {
        task();
        task = {}; // An abandoned result is destroyed here, before wait() can return.
        const std::scoped_lock ending(counter->mutex);
        --counter->n_running;
        counter->changed.notify_all();
    });
    thread.detach();
    ++counter_->n_running;
}

void Background::wait(double seconds) const {
    std::unique_lock lock(counter_->mutex);
    counter_->changed.wait_for(lock, as_duration(seconds), [&] { return counter_->n_running == 0; });
}

} // namespace kvseq
