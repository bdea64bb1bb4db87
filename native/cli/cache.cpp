#include "base/log.h"
#include "base/text.h"
#include "cli/report.h"
#include "llama/binding.h"

#include <iostream>

namespace kvseq::cli {
namespace {

void print_list(const Json &report) {
    const Json &entries = report.at("entries"), &conversations = report.at("conversations");
    if (entries.empty()) {
        std::cout << "no prompts are stored\n";
    } else {
        print_table(entries);
    }
    if (!conversations.empty()) {
        std::cout << "\nconversations:\n";
        print_table(conversations);
    }
}

void print_why(const Json &report) {
    const auto field = [](const Json &object, const char *key) { return format_field(key, object.at(key)); };
    const std::string reason = report.at("reason");
    std::cout << field(report, "stored_tokens") << " of " << field(report, "prompt_tokens") << " tokens are stored.\n";
    if (reason == "empty") {
        std::cout << "Nothing is stored for this model with these settings.\n";
    } else if (reason == "identity") {
        std::cout << field(report, "other_tokens") << " are stored under another identity:\n";
        print_table(report.at("differences"));
    } else if (reason == "level") {
        std::cout << field(report, "other_tokens") << " are stored at " << field(report, "stored_level")
                  << ", which cannot serve a better level.\n";
    } else if (reason == "no_rewind") {
        std::cout << field(report, "other_tokens")
                  << " match a stored prompt, but this model's state cannot be cut there.\n";
    }
    if (report.contains("probability")) {
        std::cout << "The shared prefix has probability " << field(report, "probability")
                  << " in the trie: " << field(report, "prefix_bits") << " bits.\n";
    }
    if (report.contains("fork")) {
        const Json &fork = report.at("fork");
        const bool ends = fork.at("stored").get<std::string>().empty();
        std::cout << (ends ? "The nearest stored prompt ends" : "It leaves the nearest stored prompt") << " at token "
                  << field(fork, "token") << ", on line " << field(fork, "line") << ":\n"
                  << "  stored: " << field(fork, "before") << field(fork, "stored") << '\n'
                  << "  prompt: " << field(fork, "before") << field(fork, "prompt") << '\n';
    }
    if (report.contains("cause")) {
        std::cout << "The cause is " << field(report, "cause") << ". -f turns CRLF into LF, and -bf keeps it.\n";
    }
}

// Or `why` would report a hit for a file that misses when a client sends it.
void note_line_ends(const Path &file) {
    std::error_code unknown;
    if (std::filesystem::is_regular_file(file, unknown) && read_prompt_bytes(file).find("\r\n") != std::string::npos) {
        note(file.string(), " has CRLF line ends, which -f turns into LF; -bf takes it as a client would send it");
    }
}

void print_verdict(const Json &report) {
    for (const Json &repair : report.at("repairs")) {
        std::cout << format_field("", repair) << '\n';
    }
    for (const Json &skipped : report.at("skipped")) {
        std::cout << format_field("", skipped) << '\n';
    }
    std::cout << report.at("records") << " records checked, " << report.at("repairs").size() << " repairs\n";
}

} // namespace

int cache(const Arguments &arguments) {
    static const std::map<std::string, void (*)(const Json &)> printers{
        {"stats", print_fields}, {"list", print_list},    {"why", print_why},       {"verify", print_verdict},
        {"pin", print_fields},   {"unpin", print_fields}, {"remove", print_fields}, {"purge", print_fields},
        {"push", print_fields},  {"pull", print_fields}};
    const std::string action = arguments.words.empty() ? "" : arguments.words[0];
    if (!printers.count(action)) {
        throw UsageError(action.empty() ? "missing the action" : "unknown action '" + action + "'");
    }
    const bool names_entry = action == "pin" || action == "unpin" || action == "remove" || action == "push";
    const bool needs_prompt = action == "why" || action == "pull";
    const bool by_prompt = needs_prompt || arguments.has_prompt();
    const bool by_id = names_entry && !by_prompt;
    arguments.require_words(1 + by_id, "an entry's id, or a model and a prompt");
    // A purge that ignored -m would remove far more than was meant.
    if (!names_entry && !needs_prompt &&
        (by_prompt || (action == "purge" && (arguments.has("model") || arguments.has("namespace"))))) {
        throw UsageError("`cache " + action + "` covers the whole cache");
    }
    if (by_prompt) {
        arguments.require("model");
    }
    if (action == "push" || action == "pull") {
        arguments.require("shared");
    }
    const std::string prompt = by_prompt ? arguments.prompt() : "";
    if (by_prompt || action == "list" || action == "verify") {
        capture_llama_log();
    }

    Result result;
    check(kvseq_manage(&arguments.options, action.c_str(), by_id ? arguments.words[1].c_str() : nullptr,
                       by_prompt ? prompt.data() : nullptr, prompt.size(), result.out()));
    print_report(arguments, result.report(), printers.at(action));
    if (action == "why" && arguments.has("file")) {
        note_line_ends(arguments.value("file"));
    }
    return 0;
}

} // namespace kvseq::cli
