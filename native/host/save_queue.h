// Runs saves off the host's thread, one at a time, and bounds the bytes that wait.
#pragma once

#include "base/bytes.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace kvseq::host {

class SaveQueue {
  public:
    struct Job {
        std::function<void(const std::atomic<bool> &stop)> work;
        const void *shelf = nullptr;
        Tokens tokens;
        size_t bytes = 0;
        bool is_replaceable = false; // by a later save of the same tokens and more
    };

    // Jobs may queue up to `most_bytes`; a larger one queues alone.
    explicit SaveQueue(size_t most_bytes) : most_bytes_(most_bytes) {}
    ~SaveQueue();
    SaveQueue(const SaveQueue &) = delete;
    SaveQueue &operator=(const SaveQueue &) = delete;

    // Returns when a state of `bytes` may be copied and pushed. A full queue first stops the replaceable
    // saves that `tokens` continue, and only then waits.
    void make_room(size_t bytes, const void *shelf = nullptr, const Tokens &tokens = {});
    void push(Job job);
    // The longest prefix of `tokens` that an unfinished save holds.
    size_t pending_prefix(const void *shelf, const Tokens &tokens);
    // Waits for those saves to hold fewer than `count` of the tokens, and returns whether they do. In
    // both of these, negative `seconds` are no limit.
    bool wait_for(const void *shelf, const Tokens &tokens, size_t count, double seconds);
    // Stops the jobs that are left after `seconds`.
    void flush(double seconds = -1);

  private:
    struct Entry {
        Job job;
        std::atomic<bool> stop{false};
    };

    size_t longest(const void *shelf, const Tokens &tokens) const;
    void serve();

    const size_t most_bytes_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Entry> entries_; // the first is running
    size_t bytes_ = 0;
    std::string last_failure_;
    std::thread thread_; // ends when the queue is empty
};

} // namespace kvseq::host
