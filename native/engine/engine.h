// The one interface through which the cache reads and writes a host's state. It has no llama.cpp types.
// llama/context_engine.h implements it for the pinned llama.cpp's contexts, and callback_engine.h for any other host.
// The native tests have a fake.
#pragma once

#include "engine/positions.h"
#include "engine/state_format.h"

#include <map>

namespace kvseq {

using SeqId = int32_t;

// Positions [first, last).
struct Range {
    size_t first = 0;
    size_t last = 0;

    size_t size() const { return last - first; }
};

// The sizes that the host's context was made with.
struct ContextSizes {
    size_t n_sequences = 1;
    size_t n_ctx = 0; // of one sequence
    size_t n_batch = 0;
    size_t n_ubatch = 0;
};

// The parts in which an engine takes a restored prefix, in order.
struct WritePlan {
    std::vector<Range> attention; // one part for each; none if the state has no attention cache
    // Whether the checkpoint goes in the same part as the attention. Otherwise it is the last part, by itself.
    bool joins_checkpoint = false;

    // One part, which replaces the sequence.
    static WritePlan whole_sequence(const StateFormat &format, size_t n_tokens);
    // A part for each of the codec's segments, which bounds the memory that a restore takes.
    static WritePlan by_segment(Range missing);

    size_t first_position() const { return attention.empty() ? 0 : attention.front().first; }
};

// Decoded state, on its way into a sequence.
struct StatePart {
    state::Built attention;     // has no tokens in a part that is only a checkpoint
    Buffer<uint8_t> checkpoint; // empty unless the part is only that; a joined checkpoint is the attention's trailer
    bool has_checkpoint = false;

    bool has_attention() const { return attention.kv.n_tokens != 0; }
};

struct WriteResult {
    enum class Status : uint8_t {
        done,    // all of the part is written
        more,    // some of it is: call again with the same part
        full,    // nothing is, and the sequence may be emptied; it may succeed once other sequences are freed
        refused, // it failed, and may have left the sequence in no usable state
    };
    Status status;
    size_t n_held; // how many tokens the sequence now holds
};

// One thread at a time may use an engine: the host's. It counts in tokens, whatever positions llama.cpp gives them.
class Engine {
  public:
    virtual ~Engine() = default;

    virtual const StateFormat &format() const = 0;
    virtual const ContextSizes &sizes() const = 0;
    // Probes again, for the adapters that the host has set since. This empties the sequence.
    virtual StateFormat probe(SeqId sequence) = 0;
    // Whether it can read and append ranges of positions. Otherwise it only copies and replaces whole sequences.
    virtual bool has_ranged_access() const = 0;

    // These are the positions of the sequence's prompt. The sequence need not hold all of that yet.
    const Positions &positions(SeqId sequence) const;
    void set_positions(SeqId sequence, Positions positions) { positions_[sequence] = std::move(positions); }

    // How many tokens the sequence holds.
    virtual size_t length(SeqId sequence) const = 0;
    // False if the host has dropped the sequence's first positions, as in a context shift.
    virtual bool starts_at_zero(SeqId sequence) const = 0;
    // Keeps at most the first `n_tokens`, and returns how many are left: 0 if the model cannot go back that far.
    // It keeps no part of a medium.
    virtual size_t truncate(SeqId sequence, size_t n_tokens) = 0;

    // A llama.cpp sequence state that holds at least those positions. The reads throw KVSEQ_ERR_LLAMA.
    virtual Buffer<uint8_t> read(SeqId sequence, Range range) const = 0;
    // About how many bytes read() would return.
    virtual size_t read_size(SeqId sequence, Range range) const = 0;
    virtual Buffer<uint8_t> read_checkpoint(SeqId sequence) const = 0;

    // How to restore the `missing` positions to a sequence that holds those before them.
    virtual WritePlan plan_writes(Range missing) const = 0;
    // Writes a part, or as much of it as takes a few milliseconds, to a sequence that holds `n_held` tokens.
    // `tokens` are all that the sequence will hold after the last part.
    virtual WriteResult write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t n_held) = 0;
    // ": " and the host's reason for the last failure, or "" if it gave none.
    virtual std::string take_error() = 0;

  protected:
    // Turns a state that llama.cpp saved into what read() returns.
    Buffer<uint8_t> numbered_as_text(SeqId sequence, Buffer<uint8_t> state) const;
    // The bytes with which llama.cpp replaces a sequence, from the one part of WritePlan::whole_sequence().
    View whole_state_for_host(SeqId sequence, const StatePart &part) const;

  private:
    std::map<SeqId, Positions> positions_;
};

// Runs the model. The cache needs this only to bring a draft model up to the tokens that it restored to the target.
class Evaluator {
  public:
    virtual ~Evaluator() = default;

    // Evaluates those positions of `tokens` in one batch, without logits. Throws KVSEQ_ERR_LLAMA.
    virtual void evaluate(SeqId sequence, const Tokens &tokens, Range range) = 0;
};

} // namespace kvseq
