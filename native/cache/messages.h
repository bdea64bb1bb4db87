// The messages of a chat, as its tokens show them. Checkpoints go where they end.
#pragma once

#include "llama/binding.h"

#include <set>

namespace kvseq {

class Messages {
  public:
    explicit Messages(const llama_vocab *vocabulary);

    // A message ends with any end-of-generation token, or with <|end|>.
    const std::set<int32_t> &end_tokens() const { return end_tokens_; }
    // The position after each message.
    std::vector<size_t> ends(const Tokens &tokens) const;
    // That of the last one that the user wrote, rather than the model or a tool; 0 if there is none.
    size_t last_user_end(const Tokens &tokens) const;

  private:
    bool is_from_user(const Tokens &tokens, size_t begin, size_t end) const;

    const llama_vocab *vocabulary_;
    std::set<int32_t> end_tokens_;
};

} // namespace kvseq
