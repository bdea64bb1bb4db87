// Finds the messages of a chat in its tokens. Later prompts tend to leave a chat where a message ends.
#pragma once

#include "engine/tokenizer.h"

namespace kvseq {

// It does not borrow the tokenizer, so a copy may go to another thread and outlive the model.
class MessageEnds {
  public:
    MessageEnds() = default;
    explicit MessageEnds(const Tokenizer &tokenizer) : end_tokens_(tokenizer.message_end_tokens()) {}

    bool is_end_token(int32_t token) const { return end_tokens_.count(token) != 0; }
    // The position after each message.
    std::vector<size_t> positions_in(const Tokens &tokens) const;

  private:
    std::set<int32_t> end_tokens_;
};

// The position after the last message that the user wrote, rather than the model or a tool; 0 if there is none.
size_t last_user_message_end(const Tokens &tokens, const MessageEnds &message_ends, const Tokenizer &tokenizer);

} // namespace kvseq
