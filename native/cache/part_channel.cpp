#include "cache/part_channel.h"

#include "base/clock.h"

#include <utility>

namespace kvseq {

void PartChannel::send(StatePart part) {
    std::unique_lock lock(mutex_);
    decode_seconds_ += since_last_received_.seconds();
    waiting_ = std::move(part);
    changed_.notify_all();
    changed_.wait(lock, [&] { return !waiting_ || is_cancelled_; });
    check_stop(&is_cancelled_);
}

void PartChannel::close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
}

PartChannel::Event PartChannel::receive(std::optional<StatePart> &part, double timeout, const Deadline &deadline) {
    std::unique_lock lock(mutex_);
    const auto seconds_left = [&] { return timeout - decode_seconds_ - since_last_received_.seconds(); };
    changed_.wait_for(lock, as_duration(std::min(deadline.left(), seconds_left())),
                      [&] { return waiting_ || is_closed_; });
    if (waiting_) {
        part = std::exchange(waiting_, std::nullopt);
        since_last_received_ = {};
        changed_.notify_all();
        return Event::received;
    }
    if (is_closed_) {
        return Event::closed;
    }
    return seconds_left() > 0 ? Event::none_yet : Event::timed_out;
}

void PartChannel::cancel() {
    const std::scoped_lock lock(mutex_);
    is_cancelled_ = true;
    changed_.notify_all();
}

double PartChannel::decode_seconds() const {
    const std::scoped_lock lock(mutex_);
    return decode_seconds_;
}

} // namespace kvseq
