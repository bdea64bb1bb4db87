// Speculative decoding: proposes the next few tokens, from the cache's trie of stored text or from a draft model. The
// Generator verifies them.
#pragma once

#include "cli/arguments.h"
#include "cli/draft_model.h"
#include "llama/model.h"

#include <optional>

namespace kvseq::cli {

// Wherever a method takes a cache, the cache may be null.
class Speculation {
  public:
    // Reads --spec-type and -md, and loads the draft model if it is to be used.
    Speculation(const Arguments &arguments, const LlamaModel &target);

    // Returns the length of the longest draft, which is 0 if speculation is off.
    size_t max_draft_tokens() const;
    // Returns up to `max_tokens` tokens that are likely to follow `tokens`. The trie is asked before the draft model.
    Tokens draft(kvseq_cache *cache, const Tokens &tokens, size_t max_tokens);

    // DraftModel describes these three. They do nothing if there is no draft model.
    void create_context(kvseq_cache *cache, uint32_t n_ctx);
    void catch_up(const Tokens &tokens, size_t n_tokens);
    void note_restored(const Tokens &tokens);

  private:
    bool is_on() const { return uses_trie_ || draft_model_.has_value(); }

    bool uses_trie_ = false;
    std::optional<DraftModel> draft_model_;
};

} // namespace kvseq::cli
