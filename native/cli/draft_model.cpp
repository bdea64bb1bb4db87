#include "cli/draft_model.h"

#include "cli/c_api.h"
#include "cli/sequence.h"

#include <algorithm>
#include <cmath>

namespace kvseq::cli {
namespace {

// Each draft token costs an evaluation of the draft model, which is wasted if an earlier one is wrong. So a draft is
// short, and stops at the first token that is in doubt.
constexpr size_t kMaxModelDraftTokens = 8;
constexpr double kMinDraftProbability = 0.6;

} // namespace

DraftModel::DraftModel(const Settings &target_settings, const LlamaModel &target)
    : options_{target_settings.for_draft_model()}, model_(options_.model, options_.compute) {
    require_same_vocabulary(target, model_);
    n_shared_vocabulary_ = std::min(libllama().llama_vocab_n_tokens(target.vocabulary()),
                                    libllama().llama_vocab_n_tokens(model_.vocabulary()));
}

void DraftModel::create_context(kvseq_cache *cache, uint32_t n_ctx) {
    held_.clear();
    context_.emplace(model_, model_.context_params(n_ctx));
    if (cache) {
        check(kvseq_attach_draft(cache, &options_, context_->get(), &context_->params(), /*reads_target=*/0));
    }
}

void DraftModel::catch_up(const Tokens &tokens, size_t n_tokens) {
    evaluate(tokens, n_tokens, /*logits_from=*/n_tokens);
}

Tokens DraftModel::draft(const Tokens &tokens, size_t max_tokens) {
    Tokens extended = tokens;
    Tokens draft_tokens;
    while (draft_tokens.size() < std::min(max_tokens, kMaxModelDraftTokens)) {
        evaluate(extended, extended.size(), /*logits_from=*/extended.size() - 1);
        const std::optional<llama_token> token = confident_next_token();
        if (!token) {
            break;
        }
        extended.push_back(*token);
        draft_tokens.push_back(*token);
    }
    return draft_tokens;
}

void DraftModel::evaluate(const Tokens &tokens, size_t n_tokens, size_t logits_from) {
    held_.resize(std::min(common_prefix(held_, tokens), logits_from));
    truncate_sequence(*context_, held_.size());
    while (held_.size() < n_tokens) {
        const size_t batch_end = std::min(n_tokens, held_.size() + LlamaContext::kBatch);
        context_->evaluate(tokens, held_.size(), batch_end, logits_from);
        held_ = prefix_of(tokens, batch_end);
    }
}

std::optional<llama_token> DraftModel::confident_next_token() const {
    const float *logits = libllama().llama_get_logits_ith(context_->get(), -1);
    const float *max_logit = std::max_element(logits, logits + n_shared_vocabulary_);

    // The likeliest token's probability is the reciprocal of this sum.
    double softmax_sum = 0;
    for (int32_t token = 0; token < n_shared_vocabulary_; ++token) {
        softmax_sum += std::exp(logits[token] - *max_logit);
    }
    if (softmax_sum * kMinDraftProbability > 1) {
        return std::nullopt;
    }
    return static_cast<llama_token>(max_logit - logits);
}

} // namespace kvseq::cli
