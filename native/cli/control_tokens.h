// Keeps a chat's messages from being read as markup. In a template, text such as <|im_start|> stands for a control
// token. In a message it must stay text, or the message could end its own turn and start another.
//
// The Jinja engine tracks which strings came from a message, but filters such as `join` lose that mark. So each control
// token that a message spells also goes through the template between two quote characters.
#pragma once

#include "base/json.h"
#include "cli/jinja_template.h"
#include "llama/tokenizer.h"

#include <string>
#include <vector>

namespace kvseq::cli {

// Returns the messages as valid UTF-8, with the control tokens in their content quoted.
Json quote_control_tokens(const LlamaTokenizer &tokenizer, const Json &messages);

// Tokenizes what a template made of those messages, without the quotes. Only the template's own text can give a
// control token. No opening token is added.
Tokens tokenize_rendered(const LlamaTokenizer &tokenizer, const std::vector<RenderedPart> &parts);

// Returns markup as it would appear in a reply, in which control tokens are not printed.
std::string without_control_tokens(const LlamaTokenizer &tokenizer, const std::string &markup);

} // namespace kvseq::cli
