#include "cli/chat_template.h"

#include "base/error.h"
#include "cli/control_tokens.h"

#include <algorithm>
#include <cctype>
#include <ctime>
#include <iomanip>
#include <utility>

namespace kvseq::cli {
namespace {

constexpr const char *kChatMlTemplate =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n";

// The contents of the probes' messages. No template has these words of its own.
constexpr const char *kSystemMarker = "kvseq-system";
constexpr const char *kUserMarker = "kvseq-user";
constexpr const char *kReasoningMarker = "kvseq-reasoning";
constexpr const char *kAnswerMarker = "kvseq-answer";

bool contains_text(const std::string &text, const std::string &part) { return text.find(part) != std::string::npos; }

bool is_blank(const std::string &text) { return text.find_first_not_of(" \n") == std::string::npos; }

bool has_punctuation(const std::string &text) {
    return std::any_of(text.begin(), text.end(), [](unsigned char letter) { return std::ispunct(letter) != 0; });
}

// Returns the text between the first `before` and the next `after`, or "" if either is missing.
std::string text_between(const std::string &text, const std::string &before, const std::string &after) {
    const size_t before_position = text.find(before);
    if (before_position == std::string::npos) {
        return "";
    }
    const size_t begin = before_position + before.size();
    const size_t end = text.find(after, begin);
    if (end == std::string::npos) {
        return "";
    }
    return text.substr(begin, end - begin);
}

// Templates look for a reply's reasoning under either of two names.
void set_reasoning(Json &message, const std::string &reasoning) {
    message["reasoning_content"] = reasoning;
    message["thinking"] = reasoning;
}

std::string todays_date() {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    localtime_r(&now, &local);
    return join(std::put_time(&local, "%b %d %Y"));
}

// Adds llama.cpp's defaults, except for date_string. A template that can do without today's date then gives the same
// prompt every day, and keeps its stored KV.
Json with_default_kwargs(Json kwargs) {
    kwargs.emplace("enable_thinking", true);
    kwargs.emplace("preserve_reasoning", true);
    kwargs.emplace("datetime", todays_date());
    return kwargs;
}

[[noreturn]] void fail_in_template(const std::exception &error) {
    fail(KVSEQ_ERR_MODEL, "the model's chat template failed: ", error.what());
}

JinjaTemplate parse_template_of(const LlamaModel &model) {
    const char *stored = libllama().llama_model_chat_template(model.get(), /*name=*/nullptr);
    std::string source = stored ? stored : "";
    if (source.empty() || source == "chatml") {
        source = kChatMlTemplate;
    }
    try {
        return JinjaTemplate(source);
    } catch (const std::exception &error) {
        fail_in_template(error);
    }
}

// Puts the system prompt at the start of the message that follows it.
void merge_system_prompt(Json &messages) {
    if (messages.size() < 2 || messages[0].at("role") != "system") {
        return;
    }
    const auto system_prompt = messages[0].at("content").get<std::string>();
    const auto next_content = messages[1].at("content").get<std::string>();
    messages[1]["content"] = system_prompt + "\n" + next_content;
    messages.erase(0);
}

} // namespace

Json make_message(const std::string &role, const std::string &content) {
    return {{"role", role}, {"content", content}};
}

ChatTemplate::ChatTemplate(const LlamaModel &model, Json kwargs)
    : model_(model), kwargs_(with_default_kwargs(std::move(kwargs))), template_(parse_template_of(model)) {
    detect_message_format();
    reasoning_tags_ = detect_reasoning_tags();
}

Tokens ChatTemplate::prompt(const Json &messages) const {
    std::vector<RenderedPart> parts;
    try {
        parts = template_.render(variables_for(quote_control_tokens(model_.tokenizer(), messages)));
    } catch (const std::exception &error) {
        fail_in_template(error);
    }
    Tokens tokens = tokenize_rendered(model_.tokenizer(), parts);

    // Some templates write the opening token themselves, and others leave it to the tokenizer.
    const llama_token bos = libllama().llama_vocab_bos(model_.vocabulary());
    const bool starts_with_bos = !tokens.empty() && tokens.front() == bos;
    if (libllama().llama_vocab_get_add_bos(model_.vocabulary()) && !starts_with_bos) {
        tokens.insert(tokens.begin(), bos);
    }
    return tokens;
}

// ---- Probing ----

// Each probe is adapted by what the earlier ones found.
void ChatTemplate::detect_message_format() {
    const Json system = make_message("system", kSystemMarker);
    const Json user = make_message("user", kUserMarker);
    const Json assistant = make_message("assistant", kAnswerMarker);

    detect_content_form("user", Json::array({user}), kUserMarker);
    has_system_role_ = detect_content_form("system", Json::array({system, user}), kSystemMarker);

    const Json second_turn = Json::array({user, assistant, user});
    if (!detect_content_form("assistant", second_turn, kAnswerMarker)) {
        requires_reasoning_ = true;
        detect_content_form("assistant", second_turn, kAnswerMarker);
    }
}

bool ChatTemplate::detect_content_form(const std::string &role, const Json &messages, const std::string &marker) {
    if (contains_text(probe(messages), marker)) {
        return true;
    }
    roles_with_parts_.insert(role);
    if (contains_text(probe(messages), marker)) {
        return true;
    }
    roles_with_parts_.erase(role);
    return false;
}

// The tags are what the template writes after the generation prompt, around a reply's reasoning and its answer.
ReasoningTags ChatTemplate::detect_reasoning_tags() const {
    const Json user = make_message("user", kUserMarker);
    const Json plain_reply = make_message("assistant", kAnswerMarker);
    Json reasoned_reply = plain_reply;
    set_reasoning(reasoned_reply, kReasoningMarker);

    const std::string before_reply = probe(Json::array({user}));
    const std::string with_plain_reply = probe(Json::array({user, plain_reply}), /*add_generation_prompt=*/false);
    const std::string with_reasoning = probe(Json::array({user, reasoned_reply}), /*add_generation_prompt=*/false);
    if (!contains_text(before_reply, kUserMarker)) {
        return {};
    }
    // This runs from the user's text to the end of the generation prompt, where a reply starts.
    const std::string lead_in = before_reply.substr(before_reply.find(kUserMarker));

    const LlamaTokenizer &tokenizer = model_.tokenizer();
    ReasoningTags tags;
    tags.end = without_control_tokens(tokenizer, text_between(with_reasoning, kReasoningMarker, kAnswerMarker));
    if (!has_punctuation(tags.end)) {
        return {}; // Without its control tokens, the tag is at most a word, which any answer could contain.
    }
    const std::string start =
        without_control_tokens(tokenizer, text_between(with_reasoning, lead_in, kReasoningMarker));
    if (is_blank(start)) {
        return tags;
    }
    tags.start = start;

    // A format with channels starts an answer that has no reasoning with a part of the end tag. Other formats start it
    // with nothing, or with the whole end tag.
    const std::string answer =
        without_control_tokens(tokenizer, text_between(with_plain_reply, lead_in, kAnswerMarker));
    if (!is_blank(answer) && contains_text(tags.end, answer) && answer != tags.end) {
        tags.answer = answer;
    }
    return tags;
}

std::string ChatTemplate::probe(const Json &messages, bool add_generation_prompt) const {
    try {
        JinjaTemplate::Variables variables = variables_for(messages);
        variables.add_generation_prompt = add_generation_prompt;
        // Earlier replies may have reasoning, whatever is asked for now.
        variables.kwargs["enable_thinking"] = true;
        variables.kwargs["preserve_reasoning"] = true;

        std::string text;
        for (const RenderedPart &part : template_.render(variables)) {
            text += part.text;
        }
        return text;
    } catch (const std::exception &) {
        return "";
    }
}

// ---- Adapting messages ----

JinjaTemplate::Variables ChatTemplate::variables_for(const Json &messages) const {
    JinjaTemplate::Variables variables;
    variables.messages = adapt(messages);
    variables.kwargs = kwargs_;
    variables.bos_token = model_.tokenizer().piece(libllama().llama_vocab_bos(model_.vocabulary()));
    variables.eos_token = model_.tokenizer().piece(libllama().llama_vocab_eos(model_.vocabulary()));
    return variables;
}

Json ChatTemplate::adapt(Json messages) const {
    if (!has_system_role_) {
        merge_system_prompt(messages);
    }
    for (Json &message : messages) {
        const auto role = message.at("role").get<std::string>();
        if (role == "assistant") {
            separate_reasoning(message);
        }
        if (roles_with_parts_.count(role) != 0) {
            wrap_content_in_parts(message);
        }
    }
    return messages;
}

// A reply is saved as the model wrote it, but a template takes its reasoning in a field of its own.
void ChatTemplate::separate_reasoning(Json &message) const {
    const SplitReply reply = split_reasoning(message.at("content").get<std::string>(), reasoning_tags_);
    message["content"] = reply.answer;
    const bool lacks_required_field = requires_reasoning_ && !message.contains("reasoning_content");
    if (!reply.reasoning.empty() || lacks_required_field) {
        set_reasoning(message, reply.reasoning);
    }
}

void ChatTemplate::wrap_content_in_parts(Json &message) const {
    Json part = kwargs_; // A template may look for its settings in the part, such as the languages to translate.
    part["type"] = "text";
    part["text"] = message.at("content");
    message["content"] = Json::array({part});
}

} // namespace kvseq::cli
