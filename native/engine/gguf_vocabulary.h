// A model's vocabulary as its GGUF file lists it, for a cache that has no libllama. That is enough to find the messages
// of a chat, though not to tokenize text.
#pragma once

#include "engine/tokenizer.h"

namespace kvseq {

class GgufVocabulary final : public Tokenizer {
  public:
    // Throws KVSEQ_ERR_MODEL if the file lists no tokens.
    explicit GgufVocabulary(const Path &model);

    size_t size() const override { return pieces_.size(); }

    // Throws KVSEQ_ERR_LLAMA.
    Tokens tokenize(const std::string &text) const override;
    // Spaces and bytes are left in the vocabulary's own spelling.
    std::string piece(int32_t token) const override;
    // Empty for any but a normal token, since the other kinds are spelled in other ways.
    std::string visible_piece(int32_t token) const override;
    std::set<int32_t> message_end_tokens() const override { return end_tokens_; }

  private:
    std::vector<std::string> pieces_;
    std::vector<int32_t> types_; // llama_token_type
    std::set<int32_t> end_tokens_;
};

} // namespace kvseq
