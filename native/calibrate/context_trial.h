// Trials on a llama.cpp context.
#pragma once

#include "calibrate/common/trial.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// Empties the context, and evaluates the first `n_prefix` tokens of `text`.
void prefill(const LlamaContext &context, const Tokens &text, size_t n_prefix, Progress &progress);

// Replaces the context's sequence. Throws KVSEQ_ERR_LLAMA if llama.cpp refuses the state.
void restore_state(const LlamaContext &context, View state);

// Returns the logits of each token of the context's last batch, which has that many.
std::vector<const float *> last_logits(const LlamaContext &context, size_t n_tokens);

// The context must outlive the result, each use of which overwrites it.
std::shared_ptr<TailModel> tails_in(const LlamaContext &context);

} // namespace kvseq::calibrate
