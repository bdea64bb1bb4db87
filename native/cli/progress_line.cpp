#include "cli/progress_line.h"

#include "base/error.h"
#include "cli/interrupt.h"

#include <iomanip>
#include <iostream>
#include <unistd.h>

namespace kvseq::cli {
namespace {

constexpr double kTerminalIntervalSeconds = 0.5;
constexpr double kLogIntervalSeconds = 15;
constexpr double kMinFractionForEstimate = 0.005; // An estimate from less of the job would be mostly noise.
constexpr const char *kEraseLine = "\r\x1b[K";

} // namespace

ProgressLine::ProgressLine() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
    if (is_terminal_ && !shown_phase_.empty()) {
        std::cerr << '\n';
    }
}

int ProgressLine::callback(const char *phase, double fraction, void *user) {
    static_cast<ProgressLine *>(user)->update(phase, fraction);
    return is_interrupted() ? 0 : 1;
}

void ProgressLine::update(const std::string &phase, double fraction) {
    const Sample now{fraction, clock_.seconds()};
    const bool starts_job = !first_sample_ || fraction < last_fraction_;
    last_fraction_ = fraction;
    if (starts_job) {
        first_sample_ = now;
    }
    const double interval = is_terminal_ ? kTerminalIntervalSeconds : kLogIntervalSeconds;
    if (phase == shown_phase_ && now.seconds - shown_at_seconds_ < interval) {
        return;
    }
    shown_phase_ = phase;
    shown_at_seconds_ = now.seconds;

    const auto percent = static_cast<int>(100 * fraction);
    const std::string line = join(std::setw(3), percent, "% ", phase, estimate_time_left(now));
    if (is_terminal_) {
        std::cerr << kEraseLine + line;
    } else {
        std::cerr << line + "\n";
    }
}

std::string ProgressLine::estimate_time_left(const Sample &now) const {
    const Sample first = first_sample_.value_or(now);
    const double fraction_done = now.fraction - first.fraction;
    if (fraction_done <= kMinFractionForEstimate) {
        return "";
    }
    const auto seconds_left = static_cast<long>((now.seconds - first.seconds) * (1 - now.fraction) / fraction_done);
    return join(", about ", seconds_left / 60, " min ", seconds_left % 60, " s left");
}

Json run_with_progress(LongJob job, const kvseq_options &options) {
    catch_interrupts();
    ProgressLine progress;
    ReportBuffer report;
    check(job(&options, ProgressLine::callback, &progress, report.out()));
    return report.parse();
}

} // namespace kvseq::cli
