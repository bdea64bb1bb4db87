#pragma once

#include "base/json.h"
#include "cli/reasoning.h"
#include "llama/model.h"

#include <memory>

namespace jinja {
struct program;
struct string_part;
} // namespace jinja

namespace kvseq::cli {

// The model's own Jinja template, or ChatML if it has none. The form that it wants its messages in is found
// by rendering short conversations.
class ChatTemplate {
  public:
    // `kwargs` is an object of variables for the template.
    ChatTemplate(const LlamaModel &model, Json kwargs);

    // The tokens of a conversation up to the assistant's next reply. Each message has a role and a string as
    // its content. One that spells a control token stays text.
    Tokens prompt(const Json &messages) const;

  private:
    std::vector<jinja::string_part> render(const Json &messages, const Json &kwargs, bool generation_prompt) const;
    // The rendered text, which is empty if the template fails.
    std::string probe(const Json &messages, bool generation_prompt = true) const;
    ReasoningTags find_reasoning_tags() const;
    // A conversation in the form that the template wants.
    Json adapt(Json messages) const;

    const LlamaModel &model_;
    Json kwargs_;
    std::string source_;
    std::shared_ptr<const jinja::program> program_;
    std::vector<std::string> typed_roles_; // whose content must be a list of parts
    bool has_system_role_ = true;
    bool requires_reasoning_ = false; // in every reply, even if empty
    ReasoningTags tags_;
};

} // namespace kvseq::cli
