// A pool that lives for one job, so that no thread is left to idle, or to be lost in a fork.
#pragma once

#include <atomic>
#include <cmath>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace kvseq {

// One for each performance core that this process may use.
int default_threads();

// Lets the host's own threads go first. A pool that this thread starts has the same priority.
void lower_thread_priority();

class Pool {
  public:
    // Counts the caller. 0 or less means default_threads().
    explicit Pool(int n_threads);
    ~Pool();
    Pool(const Pool &) = delete;
    Pool &operator=(const Pool &) = delete;

    size_t size() const { return threads_.size() + 1; }

    // Calls task(0) to task(count - 1), starting them in order, and rethrows the first exception.
    void each(size_t count, const std::function<void(size_t)> &task);

  private:
    void serve();
    void work();

    std::vector<std::thread> threads_;
    std::mutex mutex_;
    std::condition_variable changed_;
    const std::function<void(size_t)> *task_ = nullptr;
    size_t count_ = 0;
    std::atomic<size_t> next_{0};
    std::atomic<size_t> round_{0};
    std::atomic<size_t> busy_{0};
    bool closing_ = false;
    std::exception_ptr failure_;
};

// Throws KVSEQ_ERR_CANCELLED if `*stop` is true. `stop` may be null.
void check_stop(const std::atomic<bool> *stop);

// Seconds as the standard library's waits take them. They overflow on very long times, so it stops at a year.
inline std::chrono::duration<double> as_duration(double seconds) {
    return std::chrono::duration<double>(std::min(seconds, 3e7));
}

class Stopwatch {
  public:
    double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

  private:
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// A time limit that several waits share. Negative seconds are no limit.
class Deadline {
  public:
    explicit Deadline(double seconds) : seconds_(seconds) {}

    bool is_unlimited() const { return seconds_ < 0 || std::isnan(seconds_); }
    bool has_passed() const { return left() == 0; }
    double left() const { return is_unlimited() ? HUGE_VAL : std::max(seconds_ - clock_.seconds(), 0.0); }

  private:
    double seconds_;
    Stopwatch clock_;
};

} // namespace kvseq
