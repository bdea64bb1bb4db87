// The floor on a cache's size. The KV is a function of the tokens, so it holds no more information than they do, and
// that is their surprisal under the model. See docs/paper.md.
#pragma once

#include "base/progress.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// Both are in bits for each token but the first, which no model predicts.
struct EntropyFloor {
    double surprisal = 0;
    double coded = 0; // what an entropy coder really takes
};

// What measure_floor() costs for each token.
constexpr double kFloorCost = 8;

// Codes the tokens with rANS under the model's own probabilities, and decodes them again. The stream depends on this
// machine's arithmetic, so it is never kept. Throws KVSEQ_ERR_LLAMA if the back end is not deterministic.
EntropyFloor measure_floor(const LlamaContext &context, const Tokens &tokens, Progress &progress);

} // namespace kvseq::calibrate
