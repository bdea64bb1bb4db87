#include "calibrate/common/held_out.h"

#include <cmath>

namespace kvseq::calibrate {

HeldOutTrials::HeldOutTrials(const std::shared_ptr<TailModel> &model, const ModelFacts &facts,
                             const std::vector<Document> &documents, Pool &pool, Progress &progress,
                             const Workspace *kept_scores)
    : documents_(documents), progress_(progress), kept_scores_(kept_scores),
      has_noise_floor_(model->has_noise_floor()) {
    trials_.reserve(documents.size());
    for (const Document &document : documents) {
        trials_.emplace_back(model, document.state->view(), facts, document.tokens, pool);
        document.state->release();
        progress.advance(kTailCost * kTailTokens);
    }
}

Score HeldOutTrials::score_requantized(ggml_type type) const {
    return mean_score(join("type-", type), /*cost=*/0,
                      [&](const Trial &trial, const Document &) { return trial.score_requantized(type); });
}

Score HeldOutTrials::score_coded(codec::EncodeParams params) const {
    const std::string name = join(name_of(params.level), "-", params.step);
    return mean_score(name, kRoundTripCost, [&](const Trial &trial, const Document &document) {
        params.side_information = document.draft ? &*document.draft : nullptr;
        return trial.score_coded(params);
    });
}

Score HeldOutTrials::mean_score(const std::string &name, double cost,
                                const std::function<Score(const Trial &, const Document &)> &score_one) const {
    Score mean;
    for (size_t i = 0; i < trials_.size(); ++i) {
        const auto measure = [&] {
            const Score score = score_one(trials_[i], documents_[i]);
            return View(&score, sizeof score).copy();
        };
        const Bytes score = kept_scores_ ? kept_scores_->get(join("score-", name, "-", i), measure) : measure();
        mean.add(Reader(score).get<Score>(), 1 / static_cast<double>(trials_.size()));
        documents_[i].state->release();
        progress_.advance(kTailCost * kTailTokens + cost * documents_[i].kv.n_tokens);
    }
    if (!std::isfinite(mean.kl)) {
        fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its logits are not finite");
    }
    return mean;
}

} // namespace kvseq::calibrate
