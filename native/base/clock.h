// Measuring time, and limiting how long a wait may take. All times are in seconds.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>

namespace kvseq {

// Converts seconds for the standard library's waits. Those overflow on very long times, so the result is capped.
inline std::chrono::duration<double> as_duration(double seconds) {
    constexpr double kMaxSeconds = 3e7; // about a year
    return std::chrono::duration<double>(std::min(seconds, kMaxSeconds));
}

// Measures the time since it was constructed.
class Stopwatch {
  public:
    double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

  private:
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// A time limit that several waits share, counted from its construction.
class Deadline {
  public:
    // A negative number of seconds, or NaN, means no limit.
    explicit Deadline(double seconds) : limit_seconds_(seconds) {}

    bool is_unlimited() const { return limit_seconds_ < 0 || std::isnan(limit_seconds_); }
    bool has_passed() const { return left() == 0; }

    // Returns the seconds that remain: 0 once the deadline has passed, and infinity if there is no limit.
    double left() const {
        if (is_unlimited()) {
            return HUGE_VAL;
        }
        return std::max(limit_seconds_ - elapsed_.seconds(), 0.0);
    }

  private:
    double limit_seconds_;
    Stopwatch elapsed_;
};

} // namespace kvseq
