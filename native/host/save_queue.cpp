#include "host/save_queue.h"

#include "base/log.h"
#include "base/threads.h"

#include <utility>

namespace kvseq::host {

SaveQueue::~SaveQueue() {
    flush();
    if (thread_.joinable()) {
        thread_.join();
    }
}

void SaveQueue::make_room(size_t bytes, const void *shelf, const Tokens &tokens) {
    std::unique_lock lock(mutex_);
    const auto fits = [&] { return bytes_ == 0 || bytes_ + bytes <= most_bytes_; };
    for (auto &[job, stop] : entries_) {
        if (!fits() && job.is_replaceable && job.shelf == shelf &&
            common_prefix(job.tokens, tokens) == job.tokens.size()) {
            stop = true;
        }
    }
    changed_.wait(lock, fits);
}

void SaveQueue::push(Job job) {
    const std::scoped_lock lock(mutex_);
    if (entries_.empty()) {
        if (thread_.joinable()) {
            thread_.join();
        }
        thread_ = std::thread([this] { serve(); }); // it starts by waiting for the lock
    }
    entries_.emplace_back().job = std::move(job);
    bytes_ += entries_.back().job.bytes;
}

size_t SaveQueue::longest(const void *shelf, const Tokens &tokens) const {
    size_t most = 0;
    for (const Entry &entry : entries_) {
        most = std::max(most, entry.job.shelf == shelf ? common_prefix(entry.job.tokens, tokens) : 0);
    }
    return most;
}

size_t SaveQueue::pending_prefix(const void *shelf, const Tokens &tokens) {
    const std::scoped_lock lock(mutex_);
    return longest(shelf, tokens);
}

bool SaveQueue::wait_for(const void *shelf, const Tokens &tokens, size_t count, double seconds) {
    std::unique_lock lock(mutex_);
    return wait_until(changed_, lock, seconds, [&] { return longest(shelf, tokens) < count; });
}

void SaveQueue::flush(double seconds) {
    std::unique_lock lock(mutex_);
    const auto is_empty = [&] { return entries_.empty(); };
    if (!wait_until(changed_, lock, seconds, is_empty)) {
        for (Entry &entry : entries_) {
            entry.stop = true;
        }
        changed_.wait(lock, is_empty);
    }
}

void SaveQueue::serve() {
    lower_thread_priority();
    std::unique_lock lock(mutex_);
    while (!entries_.empty()) {
        Entry &entry = entries_.front();
        lock.unlock();
        try {
            std::exchange(entry.job.work, nullptr)(entry.stop); // and free its state, without the lock
        } catch (const std::exception &error) {
            // A full disk fails every save alike, and once is enough to say so.
            if (const std::string cause = error.what(); !entry.stop && std::exchange(last_failure_, cause) != cause) {
                warn("not stored: ", cause);
            }
        }
        lock.lock();
        bytes_ -= entry.job.bytes;
        entries_.pop_front();
        changed_.notify_all();
    }
}

} // namespace kvseq::host
