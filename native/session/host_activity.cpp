#include "session/host_activity.h"

#include "base/error.h"

namespace kvseq {

// A host calls this for every token, so it wakes no thread: a waiting one looks again by itself.
void HostActivity::set_idle(bool is_idle) {
    const std::scoped_lock lock(mutex_);
    if (!is_idle) {
        idle_for_.reset();
    } else if (!idle_for_) {
        idle_for_.emplace();
    }
}

void HostActivity::note_change() {
    const std::scoped_lock lock(mutex_);
    may_have_work_ = true;
    changed_.notify_all();
}

void HostActivity::close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
}

bool HostActivity::wait_for_work() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, as_duration(times_.look_again), [&] { return may_have_work_ || is_closed_; });
    const bool is_idle = wait_until_idle(lock, Deadline(-1));
    may_have_work_ = false;
    return is_idle;
}

void HostActivity::pause_while_busy() {
    std::unique_lock lock(mutex_);
    if (!wait_until_idle(lock, Deadline(times_.max_pause))) {
        may_have_work_ = true;
        fail(KVSEQ_ERR_CANCELLED, "the host is busy");
    }
}

bool HostActivity::wait_until_idle(std::unique_lock<std::mutex> &lock, const Deadline &deadline) {
    while (!is_closed_ && !deadline.has_passed()) {
        const double seconds_left = times_.idle_after - (idle_for_ ? idle_for_->seconds() : 0);
        if (seconds_left <= 0) {
            return true;
        }
        changed_.wait_for(lock, as_duration(std::min(seconds_left, deadline.left())));
    }
    return false;
}

} // namespace kvseq
