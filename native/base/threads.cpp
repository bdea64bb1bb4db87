#include "base/threads.h"

#include "base/cores.h"
#include "base/error.h"

#include <algorithm>
#include <pthread.h>
#include <sys/resource.h>
#include <system_error>
#include <utility>

namespace kvseq {
namespace {

// A codec passes a hundred barriers in a tenth of a second, and waking a sleeper costs more than a short wait.
template <class Ready> void wait_briefly(const Ready &ready) {
    const Stopwatch waited;
    while (!ready() && waited.seconds() < 500e-6) {
        std::this_thread::yield();
    }
}

// A new thread takes over its parent's nice value on Linux, but not its quality-of-service class on macOS.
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
    setpriority(PRIO_PROCESS, 0, std::max(10, getpriority(PRIO_PROCESS, 0))); // per thread, on Linux
#endif
}

void check_stop(const std::atomic<bool> *stop) {
    if (stop && *stop) {
        fail(KVSEQ_ERR_CANCELLED, "stopped");
    }
}

Pool::Pool(int n_threads) {
    const int wanted = n_threads > 0 ? n_threads : default_threads();
    threads_.reserve(wanted);
    for (int i = 1; i < wanted; ++i) {
        try {
            threads_.push_back(start_at_own_priority([this] { serve(); }));
        } catch (const std::system_error &) {
            break; // fewer threads do the same work
        }
    }
}

Pool::~Pool() {
    {
        const std::scoped_lock lock(mutex_);
        closing_ = true;
        ++round_;
    }
    changed_.notify_all();
    for (std::thread &thread : threads_) {
        thread.join();
    }
}

void Pool::each(size_t count, const std::function<void(size_t)> &task) {
    if (count == 1) {
        task(0);
        return;
    }
    {
        const std::scoped_lock lock(mutex_);
        task_ = &task;
        count_ = count;
        next_ = 0;
        ++round_;
    }
    changed_.notify_all();
    work();
    wait_briefly([&] { return busy_ == 0; });
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return busy_ == 0; });
    task_ = nullptr;
    if (failure_) {
        std::rethrow_exception(std::exchange(failure_, nullptr));
    }
}

void Pool::serve() {
    for (size_t seen = 0;;) {
        wait_briefly([&] { return round_ != seen; });
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return round_ != seen; });
        seen = round_;
        if (closing_) {
            return;
        }
        if (task_) { // otherwise the round ended without this thread
            ++busy_;
            lock.unlock();
            work();
            lock.lock();
            --busy_;
            changed_.notify_all();
        }
    }
}

void Pool::work() {
    for (size_t i = next_++; i < count_; i = next_++) {
        try {
            (*task_)(i);
        } catch (...) {
            const std::scoped_lock lock(mutex_);
            failure_ = failure_ ? failure_ : std::current_exception();
            next_ = count_;
        }
    }
}

} // namespace kvseq
