#include "base/log.h"
#include "cli/chat_template.h"
#include "cli/engine.h"
#include "host/conversations.h"
#include "host/text.h"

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
            line = host::clean_text(line + "\n", "the message");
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

} // namespace

int chat(const Arguments &arguments) {
    arguments.require("model");
    arguments.require_words(0, "");
    const int64_t most = arguments.integer("predict", -1, -1, INT32_MAX);
    const bool interactive = isatty(STDIN_FILENO);
    const std::string name = arguments.value("name", kUnnamed);

    Engine engine(arguments);
    const host::Conversation conversation(arguments.options, name);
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
        engine.tokenize(*message); // refuses one that is far too long, before the template sees it
        // The reply's place is kept from the start, so that roles still alternate after a crash.
        Json asked = messages;
        asked.push_back({{"role", "user"}, {"content", *message}});
        const Tokens prompt = chat_prompt(engine.model(), asked);
        engine.reserve(prompt.size(), most);
        messages = asked;
        messages.push_back({{"role", "assistant"}, {"content", ""}});
        conversation.save(messages);

        const Engine::Outcome outcome = engine.complete(prompt, most, true);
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
