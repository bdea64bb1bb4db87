// The likely ends of a prefix: the positions from which a prompt is expected to go on.
//
// What follows a prefix attends most to its last tokens. With Method::calibrated, the tokens before each likely end
// therefore get finer steps. A prompt that ends anywhere else must evaluate its last tokens again.
#pragma once

#include "codec/common/chunk.h"

#include <vector>

namespace kvseq::codec::lossy {

// A restore leaves at most this many of a prompt's last tokens to be evaluated. With 16, the KL is about q5_0's at
// `high`. With 32, it is about what it would be after a likely end.
constexpr uint32_t kMaxTokensToEvaluate = 32;

// These two take EncodeParams::ends.

// How far a position counts as one of a prefix's last tokens, as a factor on ImportanceModel::recency_weight().
float recency_at(const std::vector<uint32_t> &ends, uint32_t position);
// Returns Payload::ends for a chunk.
std::vector<uint32_t> ends_near(const std::vector<uint32_t> &ends, const ChunkRange &chunk);

// How many of a prompt's last tokens must not be restored from a chunk, which the prompt follows up to `used_end`.
uint32_t count_tokens_to_evaluate(const Payload &chunk, uint32_t used_end, uint32_t n_prompt);

} // namespace kvseq::codec::lossy
