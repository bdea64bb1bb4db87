// A model's vocabulary, with no llama.cpp types. llama/tokenizer.h implements it.
#pragma once

#include "options/model_options.h"

#include <functional>
#include <memory>
#include <set>

namespace kvseq {

class Tokenizer {
  public:
    virtual ~Tokenizer() = default;

    // Tokenizes a whole prompt: adds the model's opening token, and lets text such as <|im_start|> stand for control
    // tokens. Throws KVSEQ_ERR_FORMAT unless the text is UTF-8.
    virtual Tokens tokenize(const std::string &text) const = 0;
    // A token's text, with control tokens spelled out. Empty for a token that the vocabulary lacks.
    virtual std::string piece(int32_t token) const = 0;
    // As piece(), but empty for a control token: what the user of a chat sees.
    virtual std::string visible_piece(int32_t token) const = 0;
    // The number of tokens.
    virtual size_t size() const = 0;
    // The tokens that end a message of a chat.
    virtual std::set<int32_t> message_end_tokens() const = 0;

    // The text of tokens[first, last), or of as many of those as there are. A medium reads "[media]".
    std::string text(const Tokens &tokens, size_t first, size_t last) const;
    // Tokenizes the whole text or, if that has many more than `n_tokens`, a start of it that still has more. So it
    // takes time and memory for `n_tokens`, however long the text is.
    Tokens tokenize_start(const std::string &text, size_t n_tokens) const;
    // tokenize(), which throws as require_room() does.
    Tokens tokenize_prompt(const std::string &text, size_t limit, const char *advice = "") const;
};

// Loads a model's vocabulary alone. Throws KVSEQ_ERR_MODEL, or KVSEQ_ERR_LLAMA if there is nothing to load it with.
using TokenizerLoader = std::function<std::shared_ptr<const Tokenizer>(const ModelOptions &)>;

// Throws KVSEQ_ERR_ARGUMENT if a prompt has more than `limit` tokens. `advice` ends the message.
void require_room(size_t n_tokens, size_t limit, const char *advice);

} // namespace kvseq
