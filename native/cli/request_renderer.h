// Renders a chat request as llama-server does, through the same code of llama.cpp's.
#pragma once

#include "base/json.h"
#include "cli/arguments.h"
#include "llama/tokenizer.h"

#include <memory>
#include <string>

struct common_chat_templates;

namespace kvseq::cli {

class RequestRenderer {
  public:
    // Loads the model's vocabulary, and the chat template that the flags or the model give.
    explicit RequestRenderer(const Arguments &arguments);

    const Tokenizer &tokenizer() const { return *tokenizer_; }

    // Returns the prompt for what parse_chat_request() returned. Throws KVSEQ_ERR_FORMAT if the template or llama.cpp
    // refuses the request.
    //
    // A request that has only system messages stands for every chat that starts with them, and has its tools. Its
    // prompt ends where the user's first words would start.
    std::string render(const Json &request) const;

  private:
    std::string render_as_server(const Json &request) const;

    Json kwargs_;
    bool uses_jinja_;
    bool continues_assistant_;
    std::shared_ptr<const LlamaTokenizer> tokenizer_;
    std::shared_ptr<const common_chat_templates> templates_;
    bool can_think_ = false;
};

} // namespace kvseq::cli
