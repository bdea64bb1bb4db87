// Running one job on several threads, and stopping it early.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace kvseq {

// Returns the number of threads to use if the user gave none: one for each performance core that the process may use.
int default_threads();

// Lowers the calling thread's priority, so that the host's own threads run first. A Pool that this thread creates
// afterwards has the same low priority.
void lower_thread_priority();

// A pool of worker threads. Create one for each job and destroy it afterwards, so that no thread is left to idle, or to
// be lost if the host forks. Only one thread at a time may use a pool.
class Pool {
  public:
    // `n_threads` includes the calling thread. If it is 0 or less, the pool has default_threads().
    //
    // A thread calls `before_task`, if that is given, before each task. It may block, to pause the job, or throw.
    explicit Pool(int n_threads, std::function<void()> before_task = {});
    ~Pool();
    Pool(const Pool &) = delete;
    Pool &operator=(const Pool &) = delete;

    // Returns the number of threads, the caller's included. It is less than was asked for if the system refused some.
    size_t size() const { return workers_.size() + 1; }

    // Calls task(0) to task(count - 1), starting them in that order, and waits for them all. If one throws, the calls
    // that have not started are skipped, and the first exception is rethrown.
    void each(size_t count, const std::function<void(size_t)> &task);

  private:
    void worker_loop();
    void run_tasks();
    void run_task(const std::function<void(size_t)> &task, size_t index) const;

    const std::function<void()> before_task_;
    std::vector<std::thread> workers_;
    std::mutex mutex_;
    std::condition_variable changed_;

    // A round is one call of each(). The atomics are those that are also used without the mutex.
    const std::function<void(size_t)> *task_ = nullptr; // null between rounds
    size_t n_tasks_ = 0;
    std::atomic<size_t> next_task_{0};
    std::atomic<size_t> round_{0}; // It rises when a round starts, and when the pool closes.
    std::atomic<size_t> n_busy_workers_{0};
    bool is_closing_ = false;
    std::exception_ptr first_failure_;
};

// Throws KVSEQ_ERR_CANCELLED if `*stop` is true. `stop` may be null.
void check_stop(const std::atomic<bool> *stop);

} // namespace kvseq
