#include "cli/request_renderer.h"

#include "base/error.h"
#include "base/text.h"
#include "cli/chat_request.h"
#include "cli/chat_template.h"
#include "cli/template_flags.h"
#include "llama/model.h"

#include <algorithm>
#include <chat.h>
#include <log.h>

namespace kvseq::cli {
namespace {

common_json to_common_json(const Json &value) { return common_json::parse(dump(value)); }

// The file's bytes are not normalized, since the server takes them as they are.
std::string template_from_flags(const Arguments &arguments) {
    if (arguments.has("chat-template-file")) {
        return read_prompt_bytes(arguments.value("chat-template-file"));
    }
    return arguments.value("chat-template");
}

bool has_only_system_messages(const Json &request) {
    const Json &messages = request.at("messages");
    return std::all_of(messages.begin(), messages.end(), [](const Json &message) {
        const Json role = field_or(message, "role", "");
        return role == "system" || role == "developer";
    });
}

// Returns the schema that the answer must follow, or "" if there is none. A few templates put it in the prompt.
std::string answer_schema(const Json &request) {
    Json schema = request.value("json_schema", Json());
    const Json format = field_or(request, "response_format", Json::object());
    const Json type = field_or(format, "type", "");
    if (type == "json_schema" && format.contains("json_schema")) {
        schema = field_or(format["json_schema"], "schema", Json::object());
    } else if (type == "json_schema" || (type == "json_object" && (format.contains("schema") || schema.empty()))) {
        schema = field_or(format, "schema", Json::object());
    }
    if (schema == Json::object()) {
        schema["type"] = "object";
    }
    return schema.is_null() ? "" : dump(schema);
}

// Sets the template's variables from those of the flags, of the request, and its "reasoning_effort", in that order.
void set_variables(const Json &request, Json kwargs, const common_json &capabilities,
                   common_chat_templates_inputs &inputs) {
    kwargs.update(field_or(request, "chat_template_kwargs", Json::object()));
    if (kwargs.value("enable_thinking", Json()).is_string()) {
        fail(KVSEQ_ERR_FORMAT, "enable_thinking takes true or false, without quotes");
    }
    inputs.enable_thinking = field_or(kwargs, "enable_thinking", inputs.enable_thinking);

    const std::string effort = field_or(request, "reasoning_effort", "");
    if (!effort.empty()) {
        kwargs["reasoning_effort"] = effort;
    }
    if (effort == "none") {
        inputs.enable_thinking = false;
        const auto levels = capabilities.at("reasoning_effort_levels").get<std::vector<std::string>>();
        if (std::find(levels.begin(), levels.end(), effort) == levels.end()) {
            kwargs.erase("reasoning_effort");
        }
    }
    for (const auto &variable : kwargs.items()) {
        inputs.chat_template_kwargs[variable.key()] = dump(variable.value());
    }
}

// Decides whether the prompt ends by starting an answer, or by continuing the last message.
void set_ending(const Json &request, bool continues_assistant, common_chat_templates_inputs &inputs) {
    inputs.add_generation_prompt = field_or(request, "add_generation_prompt", true);
    inputs.continue_final_message =
        common_chat_continuation_parse(to_common_json(request.value("continue_final_message", Json())));
    const common_chat_msg &last = inputs.messages.back();
    if (inputs.continue_final_message == COMMON_CHAT_CONTINUATION_NONE && continues_assistant &&
        last.role == "assistant") {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
        inputs.add_generation_prompt = false;
    }
    if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE && !last.tool_calls.empty()) {
        fail(KVSEQ_ERR_FORMAT, "the last message has tool calls, so their results must follow it");
    }
}

} // namespace

RequestRenderer::RequestRenderer(const Arguments &arguments)
    : kwargs_(template_kwargs(arguments)), uses_jinja_(!arguments.has("no-jinja")),
      continues_assistant_(!arguments.has("no-prefill-assistant")) {
    kwargs_.emplace("preserve_reasoning", true);
    const std::string source = template_from_flags(arguments);
    tokenizer_ = std::static_pointer_cast<const LlamaTokenizer>(load_tokenizer(arguments.options().model));

    common_log_set_verbosity_thold(LOG_LEVEL_OUTPUT); // Each failure is an exception too.
    try {
        templates_ = common_chat_templates_init(tokenizer_->model(), source);
        can_think_ = uses_jinja_ && common_chat_templates_support_enable_thinking(templates_.get());
    } catch (const std::exception &error) {
        fail(KVSEQ_ERR_MODEL, "cannot use the chat template: ", error.what());
    }
}

std::string RequestRenderer::render(const Json &request) const {
    if (!has_only_system_messages(request)) {
        return render_as_server(request);
    }
    const auto render_with_question = [&](const char *question) {
        Json chat = request;
        chat["messages"].push_back(make_message("user", question));
        return render_as_server(chat);
    };
    std::string text = render_with_question("A");
    const std::string other = render_with_question("B");
    text.erase(std::mismatch(text.begin(), text.end(), other.begin(), other.end()).first, text.end());
    text.erase(text.find_last_not_of(' ') + 1); // A space would be part of the user's first token.
    return text;
}

std::string RequestRenderer::render_as_server(const Json &request) const {
    try {
        const common_json capabilities = common_chat_templates_get_caps(templates_.get());
        common_chat_templates_inputs inputs;
        inputs.use_jinja = uses_jinja_;
        inputs.messages = common_chat_msgs_parse_oaicompat(to_common_json(request.at("messages")));
        inputs.tools = common_chat_tools_parse_oaicompat(to_common_json(request.value("tools", Json())));
        if (!uses_jinja_ && !inputs.tools.empty()) {
            fail(KVSEQ_ERR_FORMAT, "--no-jinja allows no tools");
        }
        inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(field_or(request, "tool_choice", "auto"));
        inputs.parallel_tool_calls =
            field_or(request, "parallel_tool_calls", capabilities.at("supports_parallel_tool_calls").get<bool>());
        inputs.json_schema = answer_schema(request);
        inputs.reasoning_format = common_reasoning_format_from_name(field_or(request, "reasoning_format", "deepseek"));
        inputs.enable_thinking = can_think_;
        set_variables(request, kwargs_, capabilities, inputs);
        set_ending(request, continues_assistant_, inputs);
        return common_chat_templates_apply(templates_.get(), inputs).prompt.str();
    } catch (const std::exception &error) {
        constexpr size_t kShownBytes = 600; // llama.cpp may quote the whole request.
        fail(KVSEQ_ERR_FORMAT, "cannot render the chat request: ", std::string(error.what()).substr(0, kShownBytes));
    }
}

} // namespace kvseq::cli
