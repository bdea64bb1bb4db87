// Finds a prompt's text among stored sequences that have it in other tokens. A model may generate a word in tokens that
// the tokenizer would not choose, so an answer that comes back as text need not match the answer that was stored.
#pragma once

#include "base/clock.h"
#include "cache/prefix_cache.h"
#include "engine/tokenizer.h"

namespace kvseq {

// Each token's text, as Tokenizer::visible_piece() gives it. Unlike a tokenizer, it may outlive the model.
class TokenTexts {
  public:
    explicit TokenTexts(const Tokenizer &tokenizer);

    // Empty for a token that only itself can match: a control token, or a medium's.
    std::string_view of(int32_t token) const;

  private:
    std::string all_;
    std::vector<uint32_t> ends_; // of each token's text in `all_`
};

// One tokenization of a prompt's text.
struct Tokenization {
    Tokens tokens;
    size_t n_known = 0; // how many of them, from the first on, some stored sequence has

    size_t n_unknown() const { return tokens.size() - n_known; }
};

// The prompt in the tokens of `known`, for as long as the two have the same text, and after that in its own.
Tokenization retokenize_as(const Tokens &prompt, const Tokens &known, const TokenTexts &texts);

// The tokenization that leaves the fewest tokens unknown to the store, or else `best`, which is one of `prompt` too.
// This reads the store, and makes do with what it has found when the deadline comes.
Tokenization retokenize_as_stored(const PrefixCache &cache, const Tokens &prompt, Tokenization best,
                                  const TokenTexts &texts, const Deadline &deadline);

} // namespace kvseq
