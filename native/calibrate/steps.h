// Sets each level's step by measuring KL against the model's own quantized caches.
#pragma once

#include "base/json.h"
#include "calibrate/sensitivity.h"

namespace kvseq::calibrate {

// In units of prefilled tokens.
double steps_cost(size_t n_documents, size_t n_prefix);

// Sets the profile's fidelity from documents that it was not fitted on, and returns what was measured.
// `thoroughness` is the text that it was fitted on, as a share of the default.
Json set_steps(const std::shared_ptr<codec::Profile> &profile, double thoroughness, const LlamaContext &runner,
               const ModelFacts &facts, const std::vector<Document> &documents, Pool &pool, Progress &progress);

// A row of a report.
Json describe(const std::string &name, const Score &score);

constexpr std::array<ggml_type, 3> kBaselines{GGML_TYPE_Q8_0, GGML_TYPE_Q5_0, GGML_TYPE_Q4_0};

} // namespace kvseq::calibrate
