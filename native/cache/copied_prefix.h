// The decoding side of giving one sequence a prefix that was copied from another.
#pragma once

#include "cache/restore.h"

namespace kvseq {

struct PrefixCopy {
    size_t n_tokens = 0;
    Buffer<uint8_t> attention;  // a state with at least the positions that the engine's WritePlan names
    Buffer<uint8_t> checkpoint; // empty unless the model needs one
};

// The copy must have more of the prompt than the `n_held` tokens that the engine's sequence holds.
RestoreSource copied_prefix(std::shared_ptr<const PrefixCopy> copy, const Tokens &prompt, const Engine &engine,
                            SeqId sequence, size_t n_held);

} // namespace kvseq
