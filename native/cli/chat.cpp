// `kvseq chat`: reads messages from standard input, and prints the model's replies.
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/chat_template.h"
#include "cli/commands.h"
#include "cli/conversation.h"
#include "cli/generator.h"
#include "cli/interrupt.h"
#include "cli/template_flags.h"

#include <csignal>
#include <iostream>
#include <optional>
#include <unistd.h>

namespace kvseq::cli {
namespace {

// A chat with no --name starts afresh, but is saved under this name, so that it can still be resumed.
constexpr const char *kDefaultConversationName = "last";

// ---- Input ----

// Normalizes a line of input. Warns and returns nothing if the line is not valid text.
std::optional<std::string> clean_line(const std::string &line) {
    try {
        // The line gets its LF back for the call, so that the CR of a CRLF is removed.
        std::string cleaned = clean_text(line + "\n", "the message");
        cleaned.pop_back();
        return cleaned;
    } catch (const Error &error) {
        warn(error.what());
        return std::nullopt;
    }
}

// Reads the next message that is not empty. A line that ends in a backslash is continued by the next line. Returns
// nothing at the end of the input, or after an interrupt.
std::optional<std::string> read_message(bool is_interactive) {
    std::string message;
    while (!is_interrupted()) {
        if (is_interactive) {
            std::cerr << (message.empty() ? "> " : ". ");
        }
        std::string raw_line;
        if (!std::getline(std::cin, raw_line)) {
            if (message.empty() || is_interrupted()) {
                return std::nullopt;
            }
            return message;
        }
        const std::optional<std::string> line = clean_line(raw_line);
        if (!line) {
            continue;
        }
        message += *line;
        const bool is_continued = !line->empty() && line->back() == '\\';
        if (is_continued) {
            message.back() = '\n';
        } else if (!message.empty()) {
            return message;
        }
    }
    return std::nullopt;
}

// ---- The conversation ----

class Chat {
  public:
    // Loads the model, and resumes or starts the conversation.
    Chat(const Arguments &arguments, const Json &kwargs, const ReplyOptions &reply)
        : name_(arguments.value("name", kDefaultConversationName)), reply_(reply), generator_(arguments),
          template_(generator_.model(), kwargs), conversation_(arguments.options(), name_) {
        if (arguments.has("name")) {
            messages_ = conversation_.load();
        }
        const bool has_system_prompt = arguments.has("system-prompt");
        if (!messages_.empty()) {
            note("resuming '", name_, "' after ", messages_.size(), " messages",
                 has_system_prompt ? ", with the system prompt it had" : "");
        } else if (has_system_prompt) {
            messages_.push_back(make_message("system", arguments.value("system-prompt")));
        }
    }

    const std::string &name() const { return name_; }

    // Prints the model's reply to a message, and saves both.
    void answer(const std::string &message) {
        // This refuses a message that is far too long, before the template spends time on it.
        generator_.tokenize(message);

        messages_.push_back(make_message("user", message));
        const Tokens rendered = template_.prompt(messages_);
        generator_.reserve(rendered.size(), reply_); // A message that does not fit must fail before it is saved.
        const Tokens prompt = generator_.in_stored_tokens(rendered);

        // An empty reply is saved first, so that the roles still alternate after a crash.
        messages_.push_back(make_message("assistant", ""));
        conversation_.save(messages_);

        const Completion completion = generator_.complete(prompt, reply_);
        std::cout << '\n' << std::flush;
        // A reply may stop within a character. dump() makes it valid UTF-8.
        messages_.back()["content"] = Json::parse(dump(completion.text));
        conversation_.save(messages_);
        note(completion.n_cached, " of ", prompt.size(), " tokens reused");
        generator_.rest();
    }

  private:
    const std::string name_;
    const ReplyOptions reply_;
    Generator generator_;
    const ChatTemplate template_;
    const Conversation conversation_;
    Json messages_ = Json::array();
};

} // namespace

int chat_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require_no_positionals();
    ReplyOptions reply;
    reply.max_tokens = max_reply_tokens(arguments);
    reply.prints_text = true;

    Chat chat(arguments, template_kwargs(arguments), reply);
    const bool is_interactive = isatty(STDIN_FILENO) != 0;
    if (is_interactive) {
        note("Ctrl-C stops a reply, and at the prompt leaves; --name ", chat.name(), " resumes");
    }

    catch_interrupts();
    while (const std::optional<std::string> message = read_message(is_interactive)) {
        chat.answer(*message);
        if (is_interactive && interrupt_signal() == SIGINT) {
            catch_interrupts(); // Ctrl-C stopped only the reply.
        }
    }
    return is_interrupted() && !is_interactive ? kExitInterrupted : kExitSuccess;
}

} // namespace kvseq::cli
