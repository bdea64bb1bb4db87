// Brings decoded state into a sequence. A thread of its own reads and decodes, a part at a time, and the host's thread
// writes each part to the engine between its own batches.
#pragma once

#include "base/clock.h"
#include "cache/part_channel.h"
#include "cache/store_reads.h"
#include "store/store.h"

namespace kvseq {

// Where restored state comes from: stored_prefix.h and edit.h each make one.
struct RestoreSource {
    Tokens tokens;     // all that the sequence is to hold
    size_t n_held = 0; // how many of them it holds already
    bool has_checkpoint = false;
    // Runs on the decoding thread, so it owns all that it uses. It may end before it has sent all of the tokens.
    std::function<void(PartChannel &)> decode;
};

// A failure is a warning, and leaves the sequence with a valid prefix of the tokens, or empty.
class Restore {
  public:
    // The decoder starts at once, and is given up on after `timeout` seconds of its own time. `store` is for warnings.
    Restore(Engine &engine, SeqId sequence, RestoreSource source, StoreReads &reads, double timeout,
            store::Store store);
    // It does not wait for the decoder, which stops by itself.
    ~Restore();
    Restore(const Restore &) = delete;
    Restore &operator=(const Restore &) = delete;

    enum class State : uint8_t {
        working,    // call step() again
        needs_room, // the context is full: free other sequences, and call step() again
        done,
    };
    // With no deadline, this runs until it is done. With one, it also returns after a few milliseconds of writing.
    State step(const Deadline &deadline);

    // ---- Once it is done ----

    // How many tokens the sequence holds.
    size_t n_held() const { return n_held_; }
    bool is_complete() const { return n_held_ == tokens_.size(); }
    // The decoder's own time, until it was done or was given up on.
    double decode_seconds() const { return has_timed_out_ ? timeout_ : channel_->decode_seconds(); }
    // Whether the decoder ended early because of a record, so that another lookup may find a way around that.
    bool met_bad_record() const { return decoder_has_ended_ && !is_complete(); }

  private:
    WriteResult::Status write_part(const Deadline &deadline);
    State handle_failed_write(WriteResult::Status status, const Deadline &deadline);
    State finish();

    Engine &engine_;
    const SeqId sequence_;
    StoreReads &reads_;
    const store::Store store_;
    const Tokens tokens_;
    const size_t n_held_at_start_;
    const bool needs_checkpoint_;

    const std::shared_ptr<PartChannel> channel_ = std::make_shared<PartChannel>();
    const StoreRead<void> decoder_;
    const double timeout_;

    size_t n_held_;
    std::optional<StatePart> part_; // received, and not yet fully written
    bool has_checkpoint_ = false;
    bool has_asked_for_room_ = false;
    bool decoder_has_ended_ = false;
    bool has_timed_out_ = false;
};

} // namespace kvseq
