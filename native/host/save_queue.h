// Runs saves off the host's thread, and holds at most one large state at a time.
#pragma once

#include "base/buffer.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <thread>

namespace kvseq::host {

class SaveQueue {
  public:
    // `stop` becomes true when a later save makes this one needless.
    using Work = std::function<void(const Tokens &tokens, View state, const std::atomic<bool> &stop)>;

    SaveQueue() = default;
    ~SaveQueue();
    SaveQueue(const SaveQueue &) = delete;
    SaveQueue &operator=(const SaveQueue &) = delete;

    // Returns when a state of `bytes` may be copied and pushed. A full queue first drops the saves that
    // `tokens` continue, if `merge`, and only then waits.
    void make_room(size_t bytes, const Tokens &tokens, bool merge);
    void push(Tokens tokens, Buffer<uint8_t> state, Work work);

    // The longest prefix of `tokens` that an unfinished save holds.
    size_t pending_prefix(const Tokens &tokens);
    void flush();

  private:
    struct Job {
        Tokens tokens;
        Buffer<uint8_t> state;
        Work work;
        std::atomic<bool> stop{false};
    };

    void serve();

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::unique_ptr<Job>> jobs_; // the first is running
    size_t bytes_ = 0;
    std::string last_failure_;
    std::thread thread_; // ends when the queue is empty
};

size_t common_prefix(const Tokens &a, const Tokens &b);

} // namespace kvseq::host
