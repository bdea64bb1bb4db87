#include "cli/chat_template.h"

#include <cstring>
#include <ctime>
#include <jinja/caps.h>
#include <jinja/lexer.h>
#include <jinja/parser.h>
#include <jinja/runtime.h>
#include <json.h>

namespace kvseq::cli {
namespace {

constexpr const char *kChatMl =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n";

// The texts of the probes, which no template has of its own.
constexpr const char *kSystemText = "kvseq-system", *kUserText = "kvseq-user", *kReasoningText = "kvseq-reasoning",
                     *kAnswerText = "kvseq-answer";

Json message_of(const char *role, const char *content) { return {{"role", role}, {"content", content}}; }

bool mentions(const std::string &text, const std::string &part) { return text.find(part) != std::string::npos; }

// Empty unless both are there.
std::string text_between(const std::string &text, const std::string &first, const std::string &second) {
    const size_t begin = text.find(first);
    const size_t end = begin == std::string::npos ? begin : text.find(second, begin + first.size());
    return end == std::string::npos ? "" : text.substr(begin + first.size(), end - begin - first.size());
}

// Templates know a reply's reasoning by either name.
void set_reasoning(Json &message, const std::string &reasoning) {
    message["reasoning_content"] = reasoning;
    message["thinking"] = reasoning;
}

// Puts `rewrite(spelling)` in place of each control token that a text spells.
template <class Rewrite>
std::string rewrite_control_tokens(const LlamaModel &model, const std::string &text, Rewrite rewrite) {
    std::string rewritten;
    size_t done = 0;
    for (const llama_token token : model.tokenizer().tokenize_part(text)) {
        if (!model.tokenizer().visible_piece(token).empty()) {
            continue;
        }
        const std::string spelling = model.tokenizer().piece(token);
        if (const size_t at = text.find(spelling, done); at != std::string::npos) {
            rewritten += text.substr(done, at - done) + rewrite(spelling);
            done = at + spelling.size();
        }
    }
    return rewritten + text.substr(done);
}

// Markup as a reply has it: control tokens are not printed.
std::string as_printed(const LlamaModel &model, const std::string &markup) {
    return rewrite_control_tokens(model, markup, [](const std::string &) { return ""; });
}

// The engine marks which strings came from a message, but filters such as `join` lose the mark. So a control
// token that a message spells goes through the template between two of these: U+FDD0, a noncharacter.
constexpr std::string_view kQuote = "\xef\xb7\x90";

std::string without_quotes(std::string text) {
    for (size_t at = text.find(kQuote); at != std::string::npos; at = text.find(kQuote, at)) {
        text.erase(at, kQuote.size());
    }
    return text;
}

Json quote_control_tokens(const LlamaModel &model, const Json &messages) {
    Json quoted = Json::parse(dump(messages)); // as valid UTF-8
    for (Json &message : quoted) {
        message["content"] =
            rewrite_control_tokens(model, without_quotes(message.at("content").get<std::string>()),
                                   [](const std::string &token) { return join(kQuote, token, kQuote); });
    }
    return quoted;
}

// Removes the quotes, and marks what was between them as input.
std::vector<jinja::string_part> unquote(const std::vector<jinja::string_part> &parts) {
    std::vector<jinja::string_part> unquoted;
    for (const jinja::string_part &part : parts) {
        if (part.is_input) {
            unquoted.push_back({true, without_quotes(part.val)});
            continue;
        }
        bool quoted = false;
        for (size_t begin = 0; begin < part.val.size(); quoted = !quoted) {
            const size_t end = std::min(part.val.find(kQuote, begin), part.val.size());
            unquoted.push_back({quoted, part.val.substr(begin, end - begin)});
            begin = end + kQuote.size();
        }
    }
    return unquoted;
}

std::string today() {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    char text[32];
    return {text, std::strftime(text, sizeof text, "%b %d %Y", localtime_r(&now, &local))};
}

jinja::value to_jinja(const Json &value, bool is_input) {
    return jinja::value_from_json(common_json::parse(dump(value)), is_input);
}

} // namespace

ChatTemplate::ChatTemplate(const LlamaModel &model, Json kwargs) : model_(model), kwargs_(std::move(kwargs)) {
    // llama.cpp's defaults, but for date_string: a template that can do without today's date keeps its stored KV.
    kwargs_.emplace("enable_thinking", true);
    kwargs_.emplace("preserve_reasoning", true);
    kwargs_.emplace("datetime", today());

    const char *own = libllama().llama_model_chat_template(model.get(), nullptr);
    try {
        const jinja::lexer_result lexed =
            jinja::lexer().tokenize(own && *own && std::strcmp(own, "chatml") != 0 ? own : kChatMl);
        program_ = std::make_shared<jinja::program>(jinja::parse_from_tokens(lexed));
        source_ = lexed.source;
    } catch (const std::exception &error) {
        fail(KVSEQ_ERR_MODEL, "the model's chat template failed: ", error.what());
    }

    const Json system = message_of("system", kSystemText), user = message_of("user", kUserText);
    const Json question = Json::array({user}), instructed = Json::array({system, user});
    const Json second_turn = Json::array({user, message_of("assistant", kAnswerText), user});
    // Content stays a string unless only a list of parts gets it rendered.
    const auto renders = [&](const char *role, const Json &messages, const char *text) {
        if (mentions(probe(messages), text)) {
            return true;
        }
        typed_roles_.emplace_back(role);
        if (mentions(probe(messages), text)) {
            return true;
        }
        typed_roles_.pop_back();
        return false;
    };
    renders("user", question, kUserText);
    has_system_role_ = renders("system", instructed, kSystemText);
    if (!renders("assistant", second_turn, kAnswerText)) {
        requires_reasoning_ = true;
        renders("assistant", second_turn, kAnswerText);
    }
    tags_ = find_reasoning_tags();
}

std::vector<jinja::string_part> ChatTemplate::render(const Json &messages, const Json &kwargs,
                                                     bool generation_prompt) const {
    jinja::context context(source_);
    // These two stand for variables that templates name differently.
    if (const Json &preserve = kwargs.at("preserve_reasoning"); preserve.is_boolean()) {
        jinja::caps_apply_preserve_reasoning(context, preserve.get<bool>());
    }
    if (const Json effort = kwargs.value("reasoning_effort", Json()); effort.is_string()) {
        jinja::caps_apply_reasoning_effort(context, effort.get<std::string>());
    }
    for (const auto &variable : kwargs.items()) {
        context.set_val(variable.key(), to_jinja(variable.value(), true));
    }
    context.set_val("bos_token",
                    to_jinja(model_.tokenizer().piece(libllama().llama_vocab_bos(model_.vocabulary())), false));
    context.set_val("eos_token",
                    to_jinja(model_.tokenizer().piece(libllama().llama_vocab_eos(model_.vocabulary())), false));
    context.set_val("add_generation_prompt", to_jinja(generation_prompt, false));
    auto list = jinja::mk_val<jinja::value_array>();
    for (const Json &message : messages) {
        auto object = jinja::mk_val<jinja::value_object>();
        for (const auto &field : message.items()) {
            // A template may build a control token from the role.
            object->insert(field.key(), to_jinja(field.value(), field.key() != "role"));
        }
        list->push_back(object);
    }
    context.set_val("messages", list);
    return jinja::runtime::gather_string_parts(jinja::runtime(context).execute(*program_))->as_string().parts;
}

std::string ChatTemplate::probe(const Json &messages, bool generation_prompt) const {
    Json kwargs = kwargs_; // earlier replies may have reasoning, whatever is asked for now
    kwargs["enable_thinking"] = true;
    kwargs["preserve_reasoning"] = true;
    std::string text;
    try {
        for (const jinja::string_part &part : render(adapt(messages), kwargs, generation_prompt)) {
            text += part.val;
        }
    } catch (const std::exception &) {
        return "";
    }
    return text;
}

// The tags are what the template writes after the generation prompt, around a reply's reasoning and its answer.
ReasoningTags ChatTemplate::find_reasoning_tags() const {
    const Json user = message_of("user", kUserText);
    Json reply = message_of("assistant", kAnswerText);
    const std::string asked = probe(Json::array({user})), answered = probe(Json::array({user, reply}), false);
    set_reasoning(reply, kReasoningText);
    const std::string reasoned = probe(Json::array({user, reply}), false);

    ReasoningTags tags;
    tags.end = as_printed(model_, text_between(reasoned, kReasoningText, kAnswerText));
    // Without its control tokens, a tag may be no more than a word that any answer could have.
    if (!mentions(asked, kUserText) ||
        std::none_of(tags.end.begin(), tags.end.end(), [](unsigned char c) { return std::ispunct(c); })) {
        return {};
    }
    const std::string opening = asked.substr(asked.find(kUserText));
    tags.start = as_printed(model_, text_between(reasoned, opening, kReasoningText));
    if (tags.start.find_first_not_of(" \n") == std::string::npos) {
        tags.start.clear();
    }
    // Other formats start such an answer with nothing, or with all of the end tag.
    const std::string answer = as_printed(model_, text_between(answered, opening, kAnswerText));
    if (!tags.start.empty() && answer.find_first_not_of(" \n") != std::string::npos && mentions(tags.end, answer) &&
        answer != tags.end) {
        tags.answer = answer;
    }
    return tags;
}

Json ChatTemplate::adapt(Json messages) const {
    if (!has_system_role_ && messages.size() > 1 && messages[0].at("role") == "system") {
        messages[1]["content"] =
            messages[0].at("content").get<std::string>() + "\n" + messages[1].at("content").get<std::string>();
        messages.erase(0);
    }
    for (Json &message : messages) {
        const auto role = message.at("role").get<std::string>();
        if (role == "assistant") {
            const Reply reply = split_reasoning(message.at("content").get<std::string>(), tags_);
            message["content"] = reply.content;
            if (!reply.reasoning.empty() || (requires_reasoning_ && !message.contains("reasoning_content"))) {
                set_reasoning(message, reply.reasoning);
            }
        }
        if (std::find(typed_roles_.begin(), typed_roles_.end(), role) != typed_roles_.end()) {
            Json part = kwargs_; // a template may look for its settings here, such as the languages to translate
            part["type"] = "text";
            part["text"] = message.at("content");
            message["content"] = Json::array({part});
        }
    }
    return messages;
}

Tokens ChatTemplate::prompt(const Json &messages) const {
    std::vector<jinja::string_part> parts;
    try {
        parts = unquote(render(adapt(quote_control_tokens(model_, messages)), kwargs_, true));
    } catch (const std::exception &error) {
        fail(KVSEQ_ERR_MODEL, "the model's chat template failed: ", error.what());
    }
    // Text is tokenized in one piece, as other front ends do, except around a message that needs protecting.
    Tokens tokens;
    std::string pending;
    const auto append = [&](const std::string &text, bool markup) {
        const Tokens more =
            markup ? model_.tokenizer().tokenize_part(text) : model_.tokenizer().tokenize_literally(text);
        tokens.insert(tokens.end(), more.begin(), more.end());
    };
    for (const jinja::string_part &part : parts) {
        if (part.is_input &&
            model_.tokenizer().tokenize_part(part.val) != model_.tokenizer().tokenize_literally(part.val)) {
            append(std::exchange(pending, {}), true);
            append(part.val, false);
        } else {
            pending += part.val;
        }
    }
    append(pending, true);
    const llama_token opening = libllama().llama_vocab_bos(model_.vocabulary());
    if (libllama().llama_vocab_get_add_bos(model_.vocabulary()) && (tokens.empty() || tokens[0] != opening)) {
        tokens.insert(tokens.begin(), opening);
    }
    return tokens;
}

} // namespace kvseq::cli

// The template engine asserts through ggml, which is not linked. A failed assertion becomes our error.
extern "C" [[noreturn]] void ggml_abort_in_template(const char *file, int line, const char *, ...) {
    kvseq::fail(KVSEQ_ERR_INTERNAL, "an assertion failed at ", file, ":", line);
}
