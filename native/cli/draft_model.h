// A draft model for speculative decoding, with a context that is kept in step with the target's.
#pragma once

#include "llama/model.h"
#include "options/settings.h"

#include <optional>

namespace kvseq::cli {

class DraftModel {
  public:
    // Loads the draft model that the target's settings name. Throws unless it tokenizes as the target does.
    DraftModel(const Settings &target_settings, const LlamaModel &target);

    const LlamaModel &model() const { return model_; }

    // Makes an empty context, which the other methods need. Unless `cache` is null, the cache then saves and restores
    // the draft model's KV along with the target's.
    void create_context(kvseq_cache *cache, uint32_t n_ctx);
    // Brings the sequence to the first `n_tokens` of `tokens`.
    void catch_up(const Tokens &tokens, size_t n_tokens);
    // Records that the cache has brought the sequence to `tokens`.
    void note_restored(const Tokens &tokens) { held_ = tokens; }

    // Continues `tokens` greedily, by up to `max_tokens`, for as long as the model is confident.
    Tokens draft(const Tokens &tokens, size_t max_tokens);

  private:
    // Does what catch_up() does, and computes logits from position `logits_from` on, even for tokens that are held.
    void evaluate(const Tokens &tokens, size_t n_tokens, size_t logits_from);
    // Returns the likeliest token after the last batch, unless it is too unlikely to be worth verifying.
    std::optional<llama_token> confident_next_token() const;

    const kvseq_options options_;
    const LlamaModel model_;
    int32_t n_shared_vocabulary_ = 0; // how many tokens both models have
    std::optional<LlamaContext> context_;
    Tokens held_; // the tokens whose KV the sequence holds
};

} // namespace kvseq::cli
