#include "base/threads.h"

#include "base/clock.h"
#include "base/cores.h"
#include "base/error.h"

#include <algorithm>
#include <pthread.h>
#include <sys/resource.h>
#include <system_error>
#include <utility>

namespace kvseq {
namespace {

// The codec runs a hundred rounds in a tenth of a second, and waking a sleeping thread costs more than a short spin.
// So a thread spins for this long before it sleeps.
constexpr double kSpinSeconds = 500e-6;

template <class Condition> void spin_until(const Condition &is_met) {
    const Stopwatch spun;
    while (!is_met() && spun.seconds() < kSpinSeconds) {
        std::this_thread::yield();
    }
}

// Starts a thread with the caller's priority. On Linux a new thread inherits its parent's nice value, but on macOS it
// does not inherit the quality-of-service class.
std::thread start_at_own_priority(std::function<void()> work) {
#ifdef __APPLE__
    return std::thread([work = std::move(work), quality = qos_class_self()] {
        pthread_set_qos_class_self_np(quality, 0);
        work();
    });
#else
    return std::thread(std::move(work));
#endif
}

} // namespace

int default_threads() {
    static const int count = count_performance_cores();
    return count;
}

void lower_thread_priority() {
#ifdef __APPLE__
    pthread_set_qos_class_self_np(QOS_CLASS_UTILITY, 0);
#elif defined(__linux__)
    // On Linux, these calls apply to the calling thread alone.
    constexpr int kNiceValue = 10; // the default of the `nice` command
    setpriority(PRIO_PROCESS, 0, std::max(kNiceValue, getpriority(PRIO_PROCESS, 0)));
#endif
}

void check_stop(const std::atomic<bool> *stop) {
    if (stop && *stop) {
        fail(KVSEQ_ERR_CANCELLED, "stopped");
    }
}

Pool::Pool(int n_threads, std::function<void()> before_task) : before_task_(std::move(before_task)) {
    const int n_wanted = n_threads > 0 ? n_threads : default_threads();
    workers_.reserve(n_wanted);
    for (int i = 1; i < n_wanted; ++i) {
        try {
            workers_.push_back(start_at_own_priority([this] { worker_loop(); }));
        } catch (const std::system_error &) {
            break; // Fewer threads can do the same work.
        }
    }
}

Pool::~Pool() {
    {
        const std::scoped_lock lock(mutex_);
        is_closing_ = true;
        ++round_;
    }
    changed_.notify_all();
    for (std::thread &worker : workers_) {
        worker.join();
    }
}

void Pool::each(size_t count, const std::function<void(size_t)> &task) {
    if (count == 1) {
        run_task(task, 0);
        return;
    }
    {
        const std::scoped_lock lock(mutex_);
        task_ = &task;
        n_tasks_ = count;
        next_task_ = 0;
        ++round_;
    }
    changed_.notify_all();
    run_tasks();

    const auto workers_are_done = [&] { return n_busy_workers_ == 0; };
    spin_until(workers_are_done);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, workers_are_done);
    task_ = nullptr;
    if (first_failure_) {
        std::rethrow_exception(std::exchange(first_failure_, nullptr));
    }
}

void Pool::worker_loop() {
    size_t last_round = 0;
    const auto has_new_round = [&] { return round_ != last_round; };
    while (true) {
        spin_until(has_new_round);
        std::unique_lock lock(mutex_);
        changed_.wait(lock, has_new_round);
        last_round = round_;
        if (is_closing_) {
            return;
        }
        if (!task_) {
            continue; // The round ended before this worker woke up.
        }
        ++n_busy_workers_;
        lock.unlock();
        run_tasks();
        lock.lock();
        --n_busy_workers_;
        changed_.notify_all();
    }
}

void Pool::run_task(const std::function<void(size_t)> &task, size_t index) const {
    if (before_task_) {
        before_task_();
    }
    task(index);
}

// Claims and runs tasks of the current round until none is left.
void Pool::run_tasks() {
    for (size_t i = next_task_++; i < n_tasks_; i = next_task_++) {
        try {
            run_task(*task_, i);
        } catch (...) {
            const std::scoped_lock lock(mutex_);
            if (!first_failure_) {
                first_failure_ = std::current_exception();
            }
            next_task_ = n_tasks_;
        }
    }
}

} // namespace kvseq
