// Runs saves off the host's thread, one at a time, and bounds the bytes that wait.
#pragma once

#include "base/background.h"
#include "base/bytes.h"

#include <list>

namespace kvseq {

// A job that is stopped no longer counts, and nothing waits for it: it may be stuck in the disk. So a job must own
// all that it uses.
class SaveQueue {
  public:
    struct Job {
        std::function<void(const std::atomic<bool> &stop)> work;
        const void *cache = nullptr;
        Tokens tokens;
        size_t bytes = 0;
        bool is_replaceable = false; // by a later save of the same tokens and more
    };

    // Of the bytes that wait behind the job that runs. A larger job queues alone.
    struct Limits {
        size_t usual; // more is worth a short wait for the host
        size_t most;  // more is not stored
    };

    SaveQueue(Limits limits, Background background);

    // Waits up to `seconds` for the usual limit, and returns whether a state of `bytes` may be copied and pushed.
    // It first stops the replaceable saves that `tokens` continue.
    bool make_room(size_t bytes, double seconds, const void *cache = nullptr, const Tokens &tokens = {});
    void push(Job job);
    // The longest prefix of `tokens` that an unfinished save holds.
    size_t pending_prefix(const void *cache, const Tokens &tokens);
    // Waits up to `seconds` for those saves to hold fewer than `count` of the tokens, and returns whether they do.
    bool wait_for(const void *cache, const Tokens &tokens, size_t count, double seconds);
    // Waits for all jobs, and stops those that are left at the deadline.
    void flush(const Deadline &deadline);

  private:
    struct Entry {
        Job job;
        std::atomic<bool> stop{false};
    };
    struct State {
        std::mutex mutex;
        std::condition_variable changed;
        std::list<Entry> entries; // the first is running
        size_t bytes = 0;
        std::string last_failure;

        size_t longest(const void *cache, const Tokens &tokens) const;
        void stop_if(const std::function<bool(const Job &)> &condition);
        void serve();
    };

    const Limits limits_;
    const Background background_;
    const std::shared_ptr<State> state_ = std::make_shared<State>();
};

} // namespace kvseq
