// States that take a forward pass to make: a replay, and the paper's two predictors.
#pragma once

#include "llama/model.h"
#include "state/state.h"

namespace kvseq {

// The attention cache of a sequence buffer, with the bytes that it points into.
struct Computed {
    Buffer<uint8_t> bytes;
    state::Kv kv;
};

// Throws KVSEQ_ERR_MODEL if the model does not have the tokens, or its state has no neutral form.
Computed prefill(const LlamaModel &model, const Tokens &tokens);

// At each position, the probability-weighted mean of the KV that the `top_k` likeliest tokens would have there.
// `proposer` ranks them, and may be the model itself. This costs `top_k` + 1 prefills.
Computed expected_kv(const LlamaModel &model, const LlamaModel &proposer, const Tokens &tokens, size_t top_k);

} // namespace kvseq
