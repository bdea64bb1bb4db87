// KV that takes a forward pass to make: for the `replay` level, and for the draft and topk predictors.
#pragma once

#include "llama/model.h"
#include "state/state.h"

namespace kvseq {

// Prefills the tokens in a new context. Throws KVSEQ_ERR_MODEL if the model does not have those tokens, or has no
// attention cache that kvseq can read.
state::Built compute_kv(const LlamaModel &model, const Tokens &tokens);

// At each position, the mean of the KV that the `top_k` likeliest tokens would have there, weighted by their
// probabilities. `proposer` ranks them, and may be the model itself. This costs `top_k` + 1 prefills.
state::Built compute_expected_kv(const LlamaModel &model, const LlamaModel &proposer, const Tokens &tokens,
                                 size_t top_k);

} // namespace kvseq
