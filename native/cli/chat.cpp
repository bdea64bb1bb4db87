#include "base/log.h"
#include "base/text.h"
#include "cli/chat_template.h"
#include "cli/conversations.h"
#include "cli/generator.h"

#include <csignal>
#include <iostream>
#include <unistd.h>

namespace kvseq::cli {
namespace {

constexpr const char *kUnnamed = "last";

// The next line that is not empty. One that ends in a backslash goes on.
std::optional<std::string> read_message(bool interactive) {
    std::string message, line;
    while (!interrupted()) {
        if (interactive) {
            std::cerr << (message.empty() ? "> " : ". ");
        }
        if (!std::getline(std::cin, line)) {
            return message.empty() || interrupted() ? std::nullopt : std::optional(message);
        }
        try {
            line = clean_text(line + "\n", "the message");
        } catch (const Error &error) {
            warn(error.what());
            continue;
        }
        line.pop_back();
        if (!line.empty() && line.back() == '\\') {
            line.back() = '\n';
            message += line;
        } else if (message += line; !message.empty()) {
            return message;
        }
    }
    return std::nullopt;
}

// The template's variables. -rea takes llama.cpp's spellings, and overrides an enable_thinking in the JSON.
Json template_kwargs(const Arguments &arguments) {
    constexpr int kDeepest = 64; // copying and rendering a value recurse
    const auto limit_depth = [](int depth, Json::parse_event_t, const Json &) {
        if (depth > kDeepest) {
            throw UsageError("--chat-template-kwargs is nested too deeply");
        }
        return true;
    };
    Json kwargs = Json::parse(arguments.value("chat-template-kwargs", "{}"), limit_depth, false);
    if (!kwargs.is_object()) {
        throw UsageError(R"(--chat-template-kwargs takes a JSON object, such as '{"reasoning_effort": "low"}')");
    }
    if (kwargs.contains("enable_thinking") && !kwargs["enable_thinking"].is_boolean()) {
        throw UsageError("enable_thinking in --chat-template-kwargs takes true or false, without quotes");
    }
    const std::string reasoning = arguments.value("reasoning", "auto");
    if (reasoning == "on" || reasoning == "enabled" || reasoning == "true" || reasoning == "1") {
        kwargs["enable_thinking"] = true;
    } else if (reasoning == "off" || reasoning == "disabled" || reasoning == "false" || reasoning == "0") {
        kwargs["enable_thinking"] = false;
    } else if (reasoning != "auto" && reasoning != "-1") {
        throw UsageError(join("--reasoning takes on, off or auto, not '", reasoning, "'"));
    }
    return kwargs;
}

} // namespace

int chat(const Arguments &arguments) {
    arguments.require("model");
    arguments.require_words(0, "");
    const int64_t most = arguments.integer("predict", -1, -1, INT32_MAX);
    const bool interactive = isatty(STDIN_FILENO);
    const std::string name = arguments.value("name", kUnnamed);
    const Json kwargs = template_kwargs(arguments);

    Generator generator(arguments);
    const ChatTemplate chat_template(generator.model(), kwargs);
    const Conversation conversation(arguments.options, name);
    Json messages = arguments.has("name") ? conversation.load() : Json::array();
    if (!messages.empty()) {
        note("resuming '", name, "' after ", messages.size(), " messages",
             arguments.has("system-prompt") ? ", with the system prompt it had" : "");
    } else if (arguments.has("system-prompt")) {
        messages.push_back({{"role", "system"}, {"content", arguments.value("system-prompt")}});
    }
    if (interactive) {
        note("Ctrl-C stops a reply, and at the prompt leaves; --name ", name, " resumes");
    }

    catch_interrupts();
    while (const auto message = read_message(interactive)) {
        generator.tokenize(*message); // refuses one that is far too long, before the template sees it
        // The reply's place is kept from the start, so that roles still alternate after a crash.
        Json asked = messages;
        asked.push_back({{"role", "user"}, {"content", *message}});
        const Tokens prompt = chat_template.prompt(asked);
        generator.reserve(prompt.size(), most);
        messages = asked;
        messages.push_back({{"role", "assistant"}, {"content", ""}});
        conversation.save(messages);

        const Generator::Outcome outcome = generator.complete(prompt, most, true);
        std::cout << '\n' << std::flush;
        messages.back()["content"] = Json::parse(dump(outcome.text)); // a reply may stop within a character
        conversation.save(messages);
        note(outcome.cached, " of ", prompt.size(), " tokens reused");
        if (interactive && interrupted() == SIGINT) {
            catch_interrupts();
        }
    }
    return interrupted() && !interactive ? kInterrupted : 0;
}

} // namespace kvseq::cli
