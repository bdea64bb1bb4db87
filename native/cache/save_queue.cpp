#include "cache/save_queue.h"

#include "base/log.h"

#include <utility>

namespace kvseq {

SaveQueue::SaveQueue(Limits limits, Background background) : limits_(limits), background_(std::move(background)) {}

bool SaveQueue::make_room(size_t bytes, double seconds, const void *cache, const Tokens &tokens) {
    std::unique_lock lock(state_->mutex);
    const std::list<Entry> &entries = state_->entries;
    const auto is_within = [&](size_t limit) {
        const size_t running = entries.empty() ? 0 : entries.front().job.bytes;
        return state_->bytes == 0 || state_->bytes - running + bytes <= limit;
    };
    if (!is_within(limits_.usual)) {
        state_->stop_if([&](const Job &job) {
            return job.is_replaceable && job.cache == cache && common_prefix(job.tokens, tokens) == job.tokens.size();
        });
    }
    state_->changed.wait_for(lock, as_duration(seconds), [&] { return is_within(limits_.usual); });
    // A stopped job that has yet to free its state is no reason to give up the one that replaces it.
    return is_within(limits_.most) || (entries.front().stop && state_->bytes == entries.front().job.bytes);
}

void SaveQueue::push(Job job) {
    const std::scoped_lock lock(state_->mutex);
    if (state_->entries.empty()) {
        background_.start([state = state_] { state->serve(); }); // it starts by waiting for the lock
    }
    state_->bytes += job.bytes;
    state_->entries.emplace_back().job = std::move(job);
}

size_t SaveQueue::pending_prefix(const void *cache, const Tokens &tokens) {
    const std::scoped_lock lock(state_->mutex);
    return state_->longest(cache, tokens);
}

bool SaveQueue::wait_for(const void *cache, const Tokens &tokens, size_t count, double seconds) {
    std::unique_lock lock(state_->mutex);
    return state_->changed.wait_for(lock, as_duration(seconds), [&] { return state_->longest(cache, tokens) < count; });
}

void SaveQueue::flush(const Deadline &deadline) {
    std::unique_lock lock(state_->mutex);
    const auto is_done = [&] { return state_->entries.empty() || state_->entries.back().stop; };
    if (!state_->changed.wait_for(lock, as_duration(deadline.left()), is_done)) {
        state_->stop_if([](const Job &) { return true; });
    }
}

size_t SaveQueue::State::longest(const void *cache, const Tokens &tokens) const {
    size_t most = 0;
    for (const Entry &entry : entries) {
        if (entry.job.cache == cache && !entry.stop) {
            most = std::max(most, common_prefix(entry.job.tokens, tokens));
        }
    }
    return most;
}

void SaveQueue::State::stop_if(const std::function<bool(const Job &)> &condition) {
    for (auto entry = entries.begin(); entry != entries.end();) {
        entry->stop = entry->stop || condition(entry->job);
        if (entry->stop && entry != entries.begin()) {
            bytes -= entry->job.bytes;
            entry = entries.erase(entry);
        } else {
            ++entry;
        }
    }
}

void SaveQueue::State::serve() {
    lower_thread_priority();
    std::unique_lock lock(mutex);
    while (!entries.empty()) {
        Entry &entry = entries.front();
        lock.unlock();
        try {
            std::exchange(entry.job.work, nullptr)(entry.stop); // and free its state, without the lock
        } catch (const std::exception &error) {
            // A full disk fails every save alike, and once is enough to say so.
            if (const std::string cause = error.what(); !entry.stop && std::exchange(last_failure, cause) != cause) {
                warn("not stored: ", cause);
            }
        }
        lock.lock();
        bytes -= entry.job.bytes;
        entries.pop_front();
        changed.notify_all();
    }
}

} // namespace kvseq
