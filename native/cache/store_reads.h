// Reading the store for a host that waits. Each read is made on another thread, so that the host can give up on it.
#pragma once

#include "base/background.h"
#include "base/clock.h"
#include "base/error.h"

namespace kvseq {

// No read is given up on sooner than this, in seconds: until then it may only have been waiting for a core.
constexpr double kMinReadTimeout = 0.5;

template <class T> struct StoreRead {
    std::future<T> result;
    std::weak_ptr<void> is_running; // expires when the work ends

    bool has_started() const { return result.valid(); }
};

// Starts a session's reads. While one that was abandoned is still running, it starts no other: each would only cost
// its request the same wait, and leave another thread behind.
class StoreReads {
  public:
    explicit StoreReads(Background background) : background_(std::move(background)) {}

    bool is_stalled() const { return !abandoned_.expired(); }

    // `work` must own all that it uses. If the store is stalled, the read does not start.
    template <class Work> auto start(Work work) {
        StoreRead<decltype(work())> read;
        if (!is_stalled()) {
            auto held_while_running = std::make_shared<bool>();
            read.is_running = held_while_running;
            read.result = background_.start([held_while_running, work = std::move(work)] { return work(); });
        }
        return read;
    }

    // Gives up on a read, and returns the reason to tell the user.
    template <class T> Error abandon(const StoreRead<T> &read) {
        if (read.has_started()) {
            abandoned_ = read.is_running;
        }
        return {KVSEQ_ERR_IO, "the store is slower to read than the prompt is to prefill"};
    }

  private:
    Background background_;
    std::weak_ptr<void> abandoned_;
};

// A read that is abandoned after a timeout, in seconds.
template <class T> class TimedRead {
  public:
    template <class Work>
    TimedRead(StoreReads &reads, double timeout, Work work)
        : reads_(reads), timeout_(timeout), read_(reads.start(std::move(work))) {}

    // Waits until the read ends, or it times out, or the caller's deadline passes. Returns false in the last case only.
    bool wait(const Deadline &deadline) const {
        if (!read_.has_started()) {
            return true;
        }
        return is_ready(read_.result, std::min(deadline.left(), timeout_.left())) || timeout_.has_passed();
    }

    // Throws what the work threw. If the work is not done, abandons it and throws KVSEQ_ERR_IO.
    T get() {
        if (!read_.has_started() || !is_ready(read_.result)) {
            throw reads_.abandon(read_);
        }
        return read_.result.get();
    }

  private:
    StoreReads &reads_;
    const Deadline timeout_;
    StoreRead<T> read_;
};

} // namespace kvseq
