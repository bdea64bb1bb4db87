// A context's sequences, as the parts that kvseq stores: ranges of attention, and checkpoints.
#pragma once

#include "llama/probe.h"

#include <map>

namespace kvseq {

// A checkpoint that any context made, in the layout of the one that was probed.
Buffer<uint8_t> adapt_rest(const StateFormat &probe, Buffer<uint8_t> stored, int32_t sequence, const Tokens &tokens);

class Memory {
  public:
    Memory(llama_context *owner, StateFormat found) : context(owner), probe(std::move(found)) {}

    llama_context *const context;
    const StateFormat probe;

    // One past the last position.
    size_t length(int32_t sequence) const;
    // Whether its attention goes back to position 0.
    bool is_whole(int32_t sequence) const;
    // Keeps at most the first `count` tokens, and returns how many are left. Empties the sequence if the
    // model cannot go back that far, which llama.cpp does not always notice.
    size_t keep(int32_t sequence, size_t count);

    // A state that holds at least those positions.
    Buffer<uint8_t> copy(int32_t sequence, size_t first, size_t last) const;
    Buffer<uint8_t> copy_rest(int32_t sequence) const;

    // These return false if llama.cpp refuses. Appending needs `probe.is_ranged`.
    bool append(int32_t sequence, const Tokens &tokens, const state::Kv &kv, size_t first, size_t last) const;
    bool set_rest(int32_t sequence, View rest) const;
    bool replace(int32_t sequence, View state);

  private:
    std::map<int32_t, size_t> floors_; // what was restored in a layout that kvseq does not know
};

} // namespace kvseq
