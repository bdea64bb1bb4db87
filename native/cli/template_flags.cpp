#include "cli/template_flags.h"

#include "base/error.h"
#include "cli/chat_request.h"
#include "options/parse.h"

#include <optional>

namespace kvseq::cli {
namespace {

Json parse_template_kwargs(const std::string &text) {
    if (is_nested_too_deeply(text)) {
        throw UsageError("--chat-template-kwargs is nested too deeply");
    }
    Json kwargs = Json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false);
    if (!kwargs.is_object()) {
        throw UsageError(R"(--chat-template-kwargs takes a JSON object, such as '{"reasoning_effort": "low"}')");
    }
    if (kwargs.contains("enable_thinking") && !kwargs["enable_thinking"].is_boolean()) {
        throw UsageError("enable_thinking in --chat-template-kwargs takes true or false, without quotes");
    }
    return kwargs;
}

// Reads --reasoning, which also takes three further spellings of llama.cpp's. Returns nothing for "auto".
std::optional<bool> parse_reasoning(std::string text) {
    if (text == "enabled") {
        text = "on";
    } else if (text == "disabled") {
        text = "off";
    } else if (text == "-1") {
        text = "auto";
    }
    try {
        return parse_switch("--reasoning", text);
    } catch (const Error &) {
        throw UsageError(join("--reasoning takes on, off or auto, not '", text, "'"));
    }
}

} // namespace

Json template_kwargs(const Arguments &arguments) {
    Json kwargs = parse_template_kwargs(arguments.value("chat-template-kwargs", "{}"));
    const std::optional<bool> reasoning = parse_reasoning(arguments.value("reasoning", "auto"));
    if (reasoning.has_value()) {
        kwargs["enable_thinking"] = *reasoning;
    }
    return kwargs;
}

} // namespace kvseq::cli
