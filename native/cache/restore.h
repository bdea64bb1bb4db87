// Brings decoded KV into a sequence. A thread of its own reads and decodes, a segment at a time, and the host's
// thread appends the chunks between its batches. Without ranged access to llama.cpp's state, the whole sequence is
// decoded and then replaced.
#pragma once

#include "llama/context_engine.h"
#include "session/ledger.h"

namespace kvseq {

// Where the decoding thread hands its results to the host's.
class Handover {
  public:
    // Attention, a checkpoint, or without ranged access one state that holds both.
    struct Part {
        state::Built attention;
        Buffer<uint8_t> rest;
    };

    // Returns once the host has taken it. Throws KVSEQ_ERR_CANCELLED if the host has lost interest.
    void give(Part part);

    std::atomic<bool> stop{false};

  private:
    friend class Restore;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::optional<Part> next_;
    bool is_finished_ = false;
    Stopwatch since_taken_;
    double decode_seconds_ = 0;
};

// What is to be restored: `tokens`, of which the sequence holds the first `n_held`.
struct Source {
    Tokens tokens;
    size_t n_held = 0;
    bool has_checkpoint = false;
    std::function<void(Handover &)> decode; // it owns all that it uses
};

// For `found`, which has more of the prompt than the `n_held` tokens.
Source stored_prefix(std::shared_ptr<const PrefixCache> cache, const CacheHit &found, const Tokens &prompt,
                     size_t n_held, int32_t sequence);

class Restore {
  public:
    Restore(Ledger &ledger, const CacheResources &resources, Memory &memory, int32_t sequence, Source source);
    // It does not wait for the decoder, which stops by itself.
    ~Restore();
    Restore(const Restore &) = delete;
    Restore &operator=(const Restore &) = delete;

    enum class State : uint8_t { working, needs_room, done };
    // A failure is a warning. So is a decoder that takes longer than prefilling would.
    State step(const Deadline &deadline);

    // Once done: how many tokens the sequence holds, and the decoder's own time for each.
    size_t n_ready() const { return n_ready_; }
    double seconds_per_token() const;
    // Whether it ended early because of a record, so that another lookup may find a way around that.
    bool met_bad_record() const { return is_exhausted_ && n_ready_ < tokens_.size(); }
    // The work of restoring, in tokens decoded.
    static double cost(const Memory &memory, size_t n_stored, size_t n_held);

  private:
    // Returns false if the context is full.
    bool apply(const Deadline &deadline);
    State finish();
    void stop_decoder();

    const CacheResources &resources_;
    Memory &memory_;
    const int32_t sequence_;
    const Tokens tokens_;
    const size_t n_held_;
    const bool needs_rest_;
    size_t n_ready_;
    bool was_full_ = false, has_rest_ = false, is_exhausted_ = false;
    std::optional<Handover::Part> current_;
    const std::shared_ptr<Handover> handover_ = std::make_shared<Handover>();
    TimedRead<void> decoder_;
    const double patience_;
};

} // namespace kvseq
