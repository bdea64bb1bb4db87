// Runs writes to the store off the host's thread, one at a time, and bounds the memory of those that wait.
#pragma once

#include "base/background.h"
#include "base/bytes.h"
#include "base/clock.h"

#include <list>

namespace kvseq {

class PrefixCache;

// A job that has been told to stop no longer counts, and nothing waits for it: it may be stuck in the disk. So a job
// must own all that it uses.
class SaveQueue {
  public:
    using Work = std::function<void(const std::atomic<bool> &stop)>;

    struct Job {
        Work work;
        // The rest is for a job that saves state.
        const PrefixCache *cache = nullptr;
        Tokens tokens;
        size_t bytes = 0;
        bool is_replaceable = false; // by a later save of the same tokens and more
    };

    // Of the bytes that wait behind the job that runs. A larger job may queue if it is alone.
    struct Limits {
        size_t soft; // past this, the host waits a little
        size_t hard; // past this, the state is not stored
    };

    SaveQueue(Limits limits, Background background);

    // If another `bytes` would pass the soft limit, stops the replaceable saves that `tokens` go on from.
    void drop_replaced(size_t bytes, const PrefixCache *cache, const Tokens &tokens);
    // Waits up to `seconds` for another `bytes` to fit the soft limit. Returns whether they fit the hard one.
    bool wait_for_memory(size_t bytes, double seconds);
    void push(Job job);

    // The longest prefix of `tokens` that an unfinished save holds.
    size_t pending_prefix(const PrefixCache *cache, const Tokens &tokens);
    // Whether an unfinished save has the first `n_tokens` of `tokens`, and goes on with another token.
    bool has_pending_fork(const PrefixCache *cache, const Tokens &tokens, size_t n_tokens);
    // Waits up to `seconds` for pending_prefix() to fall below `n_tokens`, and returns whether it has.
    bool wait_until_pending_below(const PrefixCache *cache, const Tokens &tokens, size_t n_tokens, double seconds);
    // Waits up to `seconds` until no save for that cache is left, and returns whether none is.
    bool wait_until_written(const PrefixCache *cache, double seconds);
    bool is_busy() const;
    // Waits for all jobs, and stops those that are left at the deadline.
    void flush(const Deadline &deadline);

  private:
    struct Entry {
        Job job;
        std::atomic<bool> stop{false};
    };
    // The worker thread shares this, and may outlive the queue.
    struct State {
        std::mutex mutex;
        std::condition_variable changed;
        std::list<Entry> entries; // the first is running
        size_t bytes = 0;         // of all the entries
        std::string last_failure; // only the worker uses this

        // These four need the mutex.
        bool is_done() const;
        bool has_memory_for(size_t more_bytes, size_t limit) const;
        size_t pending_prefix(const PrefixCache *cache, const Tokens &tokens) const;
        void stop_if(const std::function<bool(const Job &)> &condition);

        void run_until_empty();
        void run(Entry &entry);
    };

    const Limits limits_;
    const Background background_;
    const std::shared_ptr<State> state_ = std::make_shared<State>();
};

} // namespace kvseq
