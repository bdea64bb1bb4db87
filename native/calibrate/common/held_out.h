// Documents that a profile was not fitted on, each with its trial. Every score is a mean over all of them.
#pragma once

#include "calibrate/common/trial.h"
#include "calibrate/common/workspace.h"

#include <functional>

namespace kvseq::calibrate {

// What coding and decoding a state costs, for each of its tokens.
constexpr double kRoundTripCost = 0.12;

class HeldOutTrials {
  public:
    // It borrows the documents, the pool, `progress` and `kept_scores`. If the last is not null, each score is kept
    // there, and is not measured again. It must then only ever see one profile.
    HeldOutTrials(const std::shared_ptr<TailModel> &model, const ModelFacts &facts,
                  const std::vector<Document> &documents, Pool &pool, Progress &progress,
                  const Workspace *kept_scores = nullptr);

    bool has_noise_floor() const { return has_noise_floor_; }

    // Both throw KVSEQ_ERR_MODEL if the logits are not finite.
    Score score_requantized(ggml_type type) const;
    Score score_coded(codec::EncodeParams params) const; // with each document's draft KV, if it has one

  private:
    // `cost` is that of one document, for each token of its prefix, besides evaluating the tail.
    Score mean_score(const std::string &name, double cost,
                     const std::function<Score(const Trial &, const Document &)> &score_one) const;

    const std::vector<Document> &documents_;
    Progress &progress_;
    const Workspace *kept_scores_;
    bool has_noise_floor_;
    std::vector<Trial> trials_;
};

} // namespace kvseq::calibrate
