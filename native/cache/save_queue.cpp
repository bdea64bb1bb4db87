#include "cache/save_queue.h"

#include "base/clock.h"
#include "base/log.h"

#include <utility>

namespace kvseq {

SaveQueue::SaveQueue(Limits limits, Background background) : limits_(limits), background_(std::move(background)) {}

void SaveQueue::drop_replaced(size_t bytes, const PrefixCache *cache, const Tokens &tokens) {
    const std::scoped_lock lock(state_->mutex);
    if (state_->has_memory_for(bytes, limits_.soft)) {
        return;
    }
    state_->stop_if([&](const Job &job) {
        return job.is_replaceable && job.cache == cache && common_prefix(job.tokens, tokens) == job.tokens.size();
    });
}

bool SaveQueue::wait_for_memory(size_t bytes, double seconds) {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait_for(lock, as_duration(seconds), [&] { return state_->has_memory_for(bytes, limits_.soft); });
    if (state_->has_memory_for(bytes, limits_.hard)) {
        return true;
    }
    // A stopped job that has yet to free its state is no reason to give up the one that replaces it.
    const Entry &running = state_->entries.front();
    return running.stop && state_->bytes == running.job.bytes;
}

void SaveQueue::push(Job job) {
    const std::scoped_lock lock(state_->mutex);
    if (state_->entries.empty()) {
        background_.start([state = state_] { state->run_until_empty(); }); // it starts by waiting for the mutex
    }
    state_->bytes += job.bytes;
    state_->entries.emplace_back().job = std::move(job);
}

size_t SaveQueue::pending_prefix(const PrefixCache *cache, const Tokens &tokens) {
    const std::scoped_lock lock(state_->mutex);
    return state_->pending_prefix(cache, tokens);
}

bool SaveQueue::has_pending_fork(const PrefixCache *cache, const Tokens &tokens, size_t n_tokens) {
    const auto forks_there = [&](const Entry &entry) {
        const Tokens &saved = entry.job.tokens;
        return entry.job.cache == cache && saved.size() > n_tokens && common_prefix(saved, tokens) == n_tokens;
    };
    const std::scoped_lock lock(state_->mutex);
    return n_tokens < tokens.size() && std::any_of(state_->entries.begin(), state_->entries.end(), forks_there);
}

bool SaveQueue::wait_until_pending_below(const PrefixCache *cache, const Tokens &tokens, size_t n_tokens,
                                         double seconds) {
    std::unique_lock lock(state_->mutex);
    return state_->changed.wait_for(lock, as_duration(seconds),
                                    [&] { return state_->pending_prefix(cache, tokens) < n_tokens; });
}

bool SaveQueue::wait_until_written(const PrefixCache *cache, double seconds) {
    const auto is_pending = [&](const Entry &entry) { return entry.job.cache == cache && !entry.stop; };
    std::unique_lock lock(state_->mutex);
    return state_->changed.wait_for(lock, as_duration(seconds), [&] {
        return std::none_of(state_->entries.begin(), state_->entries.end(), is_pending);
    });
}

bool SaveQueue::is_busy() const {
    const std::scoped_lock lock(state_->mutex);
    return !state_->is_done();
}

void SaveQueue::flush(const Deadline &deadline) {
    std::unique_lock lock(state_->mutex);
    if (!state_->changed.wait_for(lock, as_duration(deadline.left()), [&] { return state_->is_done(); })) {
        state_->stop_if([](const Job &) { return true; });
    }
}

// Only the running job stays in the list once it is stopped.
bool SaveQueue::State::is_done() const { return entries.empty() || entries.back().stop; }

bool SaveQueue::State::has_memory_for(size_t more_bytes, size_t limit) const {
    if (bytes == 0) {
        return true;
    }
    const size_t waiting_bytes = bytes - entries.front().job.bytes;
    return waiting_bytes + more_bytes <= limit;
}

size_t SaveQueue::State::pending_prefix(const PrefixCache *cache, const Tokens &tokens) const {
    size_t longest = 0;
    for (const Entry &entry : entries) {
        if (entry.job.cache == cache && !entry.stop) {
            longest = std::max(longest, common_prefix(entry.job.tokens, tokens));
        }
    }
    return longest;
}

void SaveQueue::State::stop_if(const std::function<bool(const Job &)> &condition) {
    auto entry = entries.begin();
    while (entry != entries.end()) {
        if (!condition(entry->job)) {
            ++entry;
        } else if (entry == entries.begin()) {
            entry->stop = true; // it is running, so the worker removes it
            ++entry;
        } else {
            bytes -= entry->job.bytes;
            entry = entries.erase(entry);
        }
    }
}

void SaveQueue::State::run_until_empty() {
    lower_thread_priority();
    std::unique_lock lock(mutex);
    while (!entries.empty()) {
        Entry &entry = entries.front();
        lock.unlock();
        run(entry);
        lock.lock();
        bytes -= entry.job.bytes;
        entries.pop_front();
        changed.notify_all();
    }
}

void SaveQueue::State::run(Entry &entry) {
    const Work work = std::exchange(entry.job.work, nullptr); // so that its state is freed here, without the mutex
    try {
        work(entry.stop);
    } catch (const std::exception &error) {
        // A full disk fails every save alike, and once is enough to say so.
        if (!entry.stop && last_failure != error.what()) {
            last_failure = error.what();
            warn("not stored: ", last_failure);
        }
    }
}

} // namespace kvseq
