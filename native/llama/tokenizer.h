// A llama.cpp vocabulary as a Tokenizer.
#pragma once

#include "engine/tokenizer.h"
#include "llama/binding.h"

namespace kvseq {

// It borrows the model's vocabulary.
class LlamaTokenizer final : public Tokenizer {
  public:
    explicit LlamaTokenizer(const llama_model *model)
        : model_(model), vocabulary_(libllama().llama_model_get_vocab(model)) {}

    const llama_model *model() const { return model_; }
    const llama_vocab *vocabulary() const { return vocabulary_; }

    Tokens tokenize(const std::string &text) const override;
    // For a part of a prompt: as tokenize(), with no opening token.
    Tokens tokenize_part(const std::string &text) const;
    // As tokenize_part(), but text such as <|im_start|> stays text.
    Tokens tokenize_literally(const std::string &text) const;

    std::string piece(int32_t token) const override;
    std::string visible_piece(int32_t token) const override;
    size_t size() const override { return libllama().llama_vocab_n_tokens(vocabulary_); }

    std::set<int32_t> message_end_tokens() const override;

  private:
    const llama_model *model_;
    const llama_vocab *vocabulary_;
};

} // namespace kvseq
