// Documents that a profile was not fitted on, each with its trial. Every score is a mean over all of them.
#pragma once

#include "calibrate/document.h"
#include "calibrate/trial.h"

#include <functional>

namespace kvseq::calibrate {

class HeldOutTrials {
  public:
    // The context, the documents, the pool and `progress` must outlive this object. Scoring one document advances
    // `progress` by `score_cost`.
    HeldOutTrials(const LlamaContext &context, const ModelFacts &facts, const std::vector<Document> &documents,
                  Pool &pool, Progress &progress, double score_cost);

    // Both throw KVSEQ_ERR_MODEL if the logits are not finite.
    Score score_requantized(ggml_type type) const;
    Score score_coded(codec::EncodeParams params) const; // with each document's draft KV, if it has one

  private:
    Score mean_score(const std::function<Score(const Trial &, const Document &)> &score_one) const;

    const std::vector<Document> &documents_;
    Progress &progress_;
    double score_cost_;
    std::vector<Trial> trials_;
};

} // namespace kvseq::calibrate
