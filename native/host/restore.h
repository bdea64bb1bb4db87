// Brings one sequence from the store into a context. A thread of its own reads and decodes, a segment at a
// time, and the host's thread appends the chunks between its batches. Without ranged access to llama.cpp's
// state, the whole sequence is decoded and then replaced.
#pragma once

#include "host/memory.h"
#include "host/shelf.h"

#include <condition_variable>
#include <thread>

namespace kvseq::host {

class Restore {
  public:
    // The sequence holds the first `n_held` of `tokens`, and `found` has more.
    Restore(std::shared_ptr<const Shelf> shelf, Memory &memory, int32_t sequence, const Tokens &tokens, Found found,
            size_t n_held);
    ~Restore();
    Restore(const Restore &) = delete;
    Restore &operator=(const Restore &) = delete;

    enum class State : uint8_t { working, needs_room, done };
    // Waits up to `seconds` for the decoder; if they are negative, until it is done. A failure is a warning.
    State step(double seconds);

    // Once done: how many tokens the sequence holds, and the decoder's own time for each.
    size_t n_ready() const { return n_ready_; }
    double seconds_per_token() const;
    // The work of restoring, in tokens decoded.
    static double cost(const Memory &memory, size_t n_stored, size_t n_held);

  private:
    struct Part {
        state::Built attention;
        Buffer<uint8_t> rest;
    };

    void produce();
    void decode_all(Pool &pool);
    Buffer<uint8_t> read_checkpoint(Pool &pool) const;
    bool hand_over(Part part);
    // Returns false if the context is full.
    bool apply(double seconds);
    State finish();

    const std::shared_ptr<const Shelf> shelf_;
    Memory &memory_;
    const int32_t sequence_;
    const Tokens tokens_;
    const Found found_;
    const size_t n_held_;
    size_t n_ready_;
    bool was_full_ = false, has_rest_ = false;
    std::optional<Part> current_;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::optional<Part> next_;
    bool produced_ = false, stopped_ = false;
    double decode_seconds_ = 0;
    std::thread thread_; // last, so that it starts last
};

} // namespace kvseq::host
