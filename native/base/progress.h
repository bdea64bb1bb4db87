// Reports how far a long job has come, and lets the caller cancel it.
#pragma once

#include "base/error.h"

#include <algorithm>

namespace kvseq {

// The job chooses the units. Those of calibrate/, and of every "cost" there, are the time to prefill one token.
class Progress {
  public:
    // `callback` may be null.
    Progress(kvseq_progress_fn callback = nullptr, void *user = nullptr) : callback_(callback), user_(user) {}

    // Starts a job of that cost.
    void plan(double units) {
        total_ = units;
        done_ = 0;
        phase_end_ = 0;
    }

    // Starts a phase of that cost. If the phase turns out longer, the reported fraction waits at the phase's end.
    void begin(const char *phase, double units) {
        phase_ = phase;
        done_ = phase_end_;
        phase_end_ += units;
    }

    // Counts work that need not be done, as when an interrupted job has done it already.
    void skip(double units) { done_ = std::min(done_ + units, phase_end_); }

    // Counts work and reports it. Throws KVSEQ_ERR_CANCELLED if the callback asks to stop.
    void advance(double units) {
        skip(units);
        if (callback_ && !callback_(phase_, std::min(done_ / total_, 1.0), user_)) {
            fail(KVSEQ_ERR_CANCELLED, "interrupted");
        }
    }

  private:
    kvseq_progress_fn callback_;
    void *user_;
    const char *phase_ = "";
    double total_ = 1;
    double done_ = 0;
    double phase_end_ = 0;
};

} // namespace kvseq
