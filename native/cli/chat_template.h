// Turns a conversation into a prompt, with the model's own chat template, or with ChatML if the model has none.
#pragma once

#include "base/json.h"
#include "cli/jinja_template.h"
#include "cli/reasoning.h"
#include "llama/model.h"

#include <set>
#include <string>

namespace kvseq::cli {

Json make_message(const std::string &role, const std::string &content);

// Templates differ in the form that they want their messages in, and do not declare it. This class finds the form by
// probing: it renders short conversations, and looks for their text in the output.
class ChatTemplate {
  public:
    // `kwargs` is an object of variables for the template. Throws KVSEQ_ERR_MODEL if the template does not parse.
    ChatTemplate(const LlamaModel &model, Json kwargs);

    // Returns the tokens of a conversation, up to where the assistant's next reply starts. `messages` is an array of
    // what make_message() returns. Throws KVSEQ_ERR_MODEL if the template fails.
    Tokens prompt(const Json &messages) const;

  private:
    void detect_message_format();
    // Returns whether `marker`, the content of one of the messages, gets rendered. If that needs the content to be a
    // list of parts, the role is recorded in `roles_with_parts_`.
    bool detect_content_form(const std::string &role, const Json &messages, const std::string &marker);
    ReasoningTags detect_reasoning_tags() const;
    // Returns the rendered text, or "" if the template fails.
    std::string probe(const Json &messages, bool add_generation_prompt = true) const;

    // Puts a conversation in the form that the template wants, as far as that has been detected.
    Json adapt(Json messages) const;
    void separate_reasoning(Json &message) const;
    void wrap_content_in_parts(Json &message) const;
    JinjaTemplate::Variables variables_for(const Json &messages) const;

    const LlamaModel &model_;
    const Json kwargs_;
    const JinjaTemplate template_;

    std::set<std::string> roles_with_parts_; // roles whose content must be a list of parts, and not a string
    bool has_system_role_ = true;
    bool requires_reasoning_ = false; // whether every reply must have a field for its reasoning, even an empty one
    ReasoningTags reasoning_tags_;
};

} // namespace kvseq::cli
