// Chooses each lossy level's quantizer step, by measuring KL divergence beside llama.cpp's own quantized caches.
// `high` may lose no more than a q5_0 cache, and `compact` no more than a q4_0 one. A q8_0 cache gives the noise floor.
#pragma once

#include "base/json.h"
#include "calibrate/document.h"
#include "calibrate/trial.h"

namespace kvseq::calibrate {

// Returns about the KL above the floor that `high` will be given, in a model where q5_0 adds `q5_kl`.
double expected_high_kl(double q5_kl);

// Returns what set_steps() usually costs.
double steps_cost(size_t n_documents, size_t n_prefix);

// Sets the profile's `fidelity` from documents that it was not fitted on, and returns a report's row for each baseline
// and each level. A level that no step satisfies gets a warning, a step of 0 and no row.
// `fitted_share` is the amount of text that the profile was fitted on, as a share of the default amount.
Json set_steps(const std::shared_ptr<codec::Profile> &profile, double fitted_share, const LlamaContext &context,
               const ModelFacts &facts, const std::vector<Document> &documents, Pool &pool, Progress &progress);

} // namespace kvseq::calibrate
