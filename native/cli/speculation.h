// Guesses at the next few tokens, from the trie and from a draft model. The engine verifies them.
#pragma once

#include "cli/arguments.h"
#include "llama/model.h"

namespace kvseq::cli {

class Speculation {
  public:
    static constexpr size_t kMostTokens = 48;

    // Loads the draft model, if there is one.
    Speculation(const Arguments &arguments, const LlamaModel &target);

    bool is_on() const { return uses_trie_ || model_; }
    // Makes the draft's context, and has the cache, which may be null, keep it in step.
    void attach(kvseq_cache *cache, uint32_t n_ctx);
    // Brings the draft to the first `count` tokens, or notes that the cache has.
    void follow(const Tokens &tokens, size_t count);
    void assume(const Tokens &tokens, size_t count) { held_ = first_of(tokens, count); }
    Tokens guess(kvseq_cache *cache, const Tokens &tokens, size_t most);

  private:
    void evaluate(const Tokens &tokens, size_t count, bool wants_logits);

    bool uses_trie_ = false;
    kvseq_options options_;
    std::optional<LlamaModel> model_;
    std::optional<LlamaContext> runner_;
    int32_t n_vocabulary_ = 0; // that both models have
    Tokens held_;
};

} // namespace kvseq::cli
