// Reading the store for a host that waits. The read is made on another thread, so that the host can give up on it.
#pragma once

#include "base/background.h"
#include "base/error.h"

namespace kvseq {

// Starts a cache's reads. While one that was given up on is still running, it starts no other: each would only cost
// its request the same wait, and leave another thread behind.
class Reads {
  public:
    explicit Reads(Background background) : background_(std::move(background)) {}

    bool is_stalled() const { return !overdue_.expired(); }

  private:
    template <class T> friend class TimedRead;

    Background background_;
    std::weak_ptr<void> overdue_;
};

template <class T> class TimedRead {
  public:
    // `work` must own all that it uses.
    template <class Work> TimedRead(Reads &reads, double patience, Work work) : reads_(reads), patience_(patience) {
        if (!reads.is_stalled()) {
            const auto token = std::make_shared<bool>();
            running_ = token;
            result_ = reads.background_.start([token, work = std::move(work)] { return work(); });
        }
    }

    bool has_started() const { return result_.valid(); }
    // Waits until the read ends, patience runs out, or the deadline. Returns false only in the last case.
    bool wait(const Deadline &deadline) const {
        return !has_started() || is_ready(result_, std::min(deadline.left(), patience_.left())) ||
               patience_.has_passed();
    }
    // Throws what the work threw, or gives up if it is not done.
    T get() {
        if (!has_started() || !is_ready(result_)) {
            throw give_up();
        }
        return result_.get();
    }
    // Returns the reason, for the user.
    Error give_up() {
        if (has_started()) {
            reads_.overdue_ = running_;
        }
        return {KVSEQ_ERR_IO, "the store is slower to read than the prompt is to prefill"};
    }

  private:
    Reads &reads_;
    const Deadline patience_;
    std::future<T> result_;
    std::weak_ptr<void> running_;
};

} // namespace kvseq
