// Chooses each lossy level's quantizer step, by measuring KL divergence beside llama.cpp's own quantized caches.
// `high` may lose no more than a q5_0 cache, and `compact` no more than a q4_0 one. A q8_0 cache gives the noise floor.
#pragma once

#include "base/json.h"
#include "calibrate/common/held_out.h"

namespace kvseq::calibrate {

// The amount of text that maps are fitted on by default.
constexpr size_t kDefaultFittedTokens = 16384;

// Returns about the KL above the floor that `high` will be given, in a model where q5_0 adds `q5_kl`.
double expected_high_kl(double q5_kl);

// Returns what set_steps() usually costs.
double steps_cost(size_t n_documents, size_t n_prefix);

// Sets the profile's `fidelity` from documents that it was not fitted on, and returns a report's row for each baseline
// and each level. A level that no step satisfies gets a step of 0 and no row. No step is coarser than `max_step_share`
// times the one that the gradients expect to be right.
Json set_steps(const std::shared_ptr<codec::Profile> &profile, double max_step_share, const HeldOutTrials &trials);

// Returns `max_step_share` for maps that were fitted on that many tokens. Less text shows less of what the heads can
// do, so such a profile keeps more in reserve.
double step_share_for(size_t n_fitted_tokens);

} // namespace kvseq::calibrate
