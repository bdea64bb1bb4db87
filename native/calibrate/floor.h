// The paper's floor: the KV is a function of the tokens, and they hold only the model's surprisal.
#pragma once

#include "calibrate/progress.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// Both in bits for each token but the first, which no model predicts.
struct Floor {
    double surprisal = 0, coded = 0;
};

// What measuring it costs for each token, beside prefilling one.
constexpr double kFloorCost = 8;

// Codes the tokens with rANS under the model's own probabilities, and decodes them again. The stream depends
// on this machine's arithmetic, so it is never kept.
Floor measure_floor(const LlamaContext &runner, const Tokens &tokens, Progress &progress);

} // namespace kvseq::calibrate
