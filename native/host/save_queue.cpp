#include "host/save_queue.h"

#include "base/log.h"
#include "base/threads.h"

#include <algorithm>

namespace kvseq::host {
namespace {
constexpr size_t kSharedBytes = size_t{16} << 20; // states may queue up to this; a larger one queues alone
}

size_t common_prefix(const Tokens &a, const Tokens &b) {
    return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

SaveQueue::~SaveQueue() {
    flush();
    if (thread_.joinable()) {
        thread_.join();
    }
}

void SaveQueue::make_room(size_t bytes, const Tokens &tokens, bool merge) {
    std::unique_lock lock(mutex_);
    const auto fits = [&] { return bytes_ == 0 || bytes_ + bytes <= kSharedBytes; };
    for (const auto &job : jobs_) {
        if (merge && !fits() && !job->tokens.empty() && common_prefix(job->tokens, tokens) == job->tokens.size()) {
            job->stop = true;
        }
    }
    changed_.wait(lock, fits);
}

void SaveQueue::push(Tokens tokens, Buffer<uint8_t> state, Work work) {
    auto job = std::make_unique<Job>();
    job->tokens = std::move(tokens);
    job->state = std::move(state);
    job->work = std::move(work);

    const std::scoped_lock lock(mutex_);
    if (jobs_.empty()) {
        if (thread_.joinable()) {
            thread_.join();
        }
        thread_ = std::thread([this] { serve(); }); // it starts by waiting for the lock
    }
    jobs_.push_back(std::move(job));
    bytes_ += jobs_.back()->state.size();
}

size_t SaveQueue::pending_prefix(const Tokens &tokens) {
    const std::scoped_lock lock(mutex_);
    size_t longest = 0;
    for (const auto &job : jobs_) {
        longest = std::max(longest, common_prefix(job->tokens, tokens));
    }
    return longest;
}

void SaveQueue::flush() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return jobs_.empty(); });
}

void SaveQueue::serve() {
    lower_thread_priority();
    std::unique_lock lock(mutex_);
    while (!jobs_.empty()) {
        const Job &job = *jobs_.front();
        lock.unlock();
        try {
            job.work(job.tokens, job.state.view(), job.stop);
        } catch (const std::exception &error) {
            // A full disk fails every save alike, and once is enough to say so.
            if (const std::string cause = error.what(); !job.stop && std::exchange(last_failure_, cause) != cause) {
                warn("not stored: ", cause);
            }
        }
        lock.lock();
        bytes_ -= job.state.size();
        jobs_.pop_front();
        changed_.notify_all();
    }
}

} // namespace kvseq::host
