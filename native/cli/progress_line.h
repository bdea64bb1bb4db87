// Shows a long job's progress on stderr.
#pragma once

#include "base/clock.h"
#include "cli/c_api.h"

#include <optional>
#include <string>

namespace kvseq::cli {

// On a terminal the line is redrawn in place. Anywhere else, such as in a log, a new line is added now and then.
class ProgressLine {
  public:
    ProgressLine();
    ~ProgressLine();

    // A kvseq_progress_fn, whose `user` is a ProgressLine. It cancels the job after an interrupt.
    static int callback(const char *phase, double fraction, void *user);

  private:
    struct Sample {
        double fraction = 0; // of the whole job
        double seconds = 0;
    };

    void update(const std::string &phase, double fraction);
    // Returns the end of the line, which is empty while it is too early to tell.
    std::string estimate_time_left(const Sample &now) const;

    const bool is_terminal_;
    Stopwatch clock_;
    std::optional<Sample> first_sample_; // A job that resumes starts above a fraction of 0.
    double last_fraction_ = 0;
    std::string shown_phase_;
    double shown_at_seconds_ = 0;
};

// A function of kvseq.h that reports its progress.
using LongJob = decltype(&kvseq_calibrate);

// Runs one under a ProgressLine, and returns its report.
Json run_with_progress(LongJob job, const kvseq_options &options);

} // namespace kvseq::cli
