#pragma once

#include "base/error.h"

#include <algorithm>

namespace kvseq::calibrate {

// Counts work in units of one prefilled token, and is where a long job learns that it must stop.
class Progress {
  public:
    Progress(kvseq_progress_fn callback = nullptr, void *user = nullptr) : callback_(callback), user_(user) {}

    void plan(double units) { total_ = units; }

    // A phase may turn out longer than planned; the fraction then waits at its end.
    void begin(const char *phase, double units) {
        phase_ = phase;
        done_ = phase_end_;
        phase_end_ += units;
    }

    // Work that an earlier run did.
    void skip(double units) { done_ = std::min(done_ + units, phase_end_); }

    // Throws KVSEQ_ERR_CANCELLED.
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
    double total_ = 1, done_ = 0, phase_end_ = 0;
};

} // namespace kvseq::calibrate
