#include "calibrate/held_out.h"

#include <cmath>

namespace kvseq::calibrate {

HeldOutTrials::HeldOutTrials(const LlamaContext &context, const ModelFacts &facts,
                             const std::vector<Document> &documents, Pool &pool, Progress &progress, double score_cost)
    : documents_(documents), progress_(progress), score_cost_(score_cost) {
    trials_.reserve(documents.size());
    for (const Document &document : documents) {
        trials_.emplace_back(context, document.state->view(), facts, document.tokens, pool);
        document.state->release();
        progress.advance(kTailCost * kTailTokens);
    }
}

Score HeldOutTrials::score_requantized(ggml_type type) const {
    return mean_score([&](const Trial &trial, const Document &) { return trial.score_requantized(type); });
}

Score HeldOutTrials::score_coded(codec::EncodeParams params) const {
    return mean_score([&](const Trial &trial, const Document &document) {
        params.side_information = document.draft ? &*document.draft : nullptr;
        return trial.score_coded(params);
    });
}

Score HeldOutTrials::mean_score(const std::function<Score(const Trial &, const Document &)> &score_one) const {
    Score mean;
    for (size_t i = 0; i < trials_.size(); ++i) {
        mean.add(score_one(trials_[i], documents_[i]), 1 / static_cast<double>(trials_.size()));
        documents_[i].state->release();
        progress_.advance(score_cost_);
    }
    if (!std::isfinite(mean.kl)) {
        fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its logits are not finite");
    }
    return mean;
}

} // namespace kvseq::calibrate
