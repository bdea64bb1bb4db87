// The one sequence that the command uses in each of its contexts.
#pragma once

#include "llama/model.h"

namespace kvseq::cli {

constexpr int32_t kSequenceId = 0; // the one that LlamaContext evaluates in

// Removes all but the sequence's first `n_tokens` tokens.
inline void truncate_sequence(const LlamaContext &context, size_t n_tokens) {
    const LlamaApi &llama = libllama();
    llama.llama_memory_seq_rm(llama.llama_get_memory(context.get()), kSequenceId, static_cast<llama_pos>(n_tokens),
                              /*p1=*/-1);
}

} // namespace kvseq::cli
