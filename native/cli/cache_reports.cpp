#include "cli/cache_reports.h"

#include "cli/report.h"

#include <iostream>

namespace kvseq::cli {
namespace {

std::string field_text(const Json &object, const char *key) { return format_field(key, object.at(key)); }

// Says why no more of the prompt can be restored. Some reasons need no more words than the fork gives.
void print_miss_reason(const Json &report) {
    const std::string reason = report.at("reason");
    if (reason == "empty") {
        std::cout << "Nothing is stored for this model with these settings.\n";
    } else if (reason == "identity") {
        std::cout << field_text(report, "other_tokens") << " are stored under another identity:\n";
        print_table(report.at("differences"));
    } else if (reason == "level") {
        std::cout << field_text(report, "other_tokens") << " are stored at " << field_text(report, "stored_level")
                  << ", which cannot serve a better level.\n";
    } else if (reason == "no_rewind") {
        std::cout << field_text(report, "other_tokens")
                  << " match a stored prompt, but this model's state cannot be cut there.\n";
    }
}

// Shows the text around the token at which the prompt and the nearest stored prompt part.
void print_fork(const Json &fork) {
    const bool stored_prompt_ends = fork.at("stored").get<std::string>().empty();
    if (stored_prompt_ends) {
        std::cout << "The nearest stored prompt ends";
    } else {
        std::cout << "It leaves the nearest stored prompt";
    }
    std::cout << " at token " << field_text(fork, "token") << ", on line " << field_text(fork, "line") << ":\n";
    std::cout << "  stored: " << field_text(fork, "before") << field_text(fork, "stored") << '\n';
    std::cout << "  prompt: " << field_text(fork, "before") << field_text(fork, "prompt") << '\n';
}

// Names the part of a chat request that a fork lies in, if the prompt was one.
void print_request_part(const Json &fork) {
    if (!fork.contains("place")) {
        return;
    }
    std::cout << "That is " << field_text(fork, "place");
    if (fork.contains("tool")) {
        std::cout << " tool " << fork["tool"].at("index") << " (" << field_text(fork["tool"], "name");
    } else {
        std::cout << " message " << fork["message"].at("index") << " (" << field_text(fork["message"], "role");
    }
    std::cout << "), counting from 0" << (fork["place"] == "in" ? "" : ", in text that the chat template adds")
              << ".\n";
}

// Prints where and how a prompt leaves the stored ones, as far as `miss` says.
void print_difference(const Json &miss) {
    if (miss.contains("fork")) {
        print_fork(miss.at("fork"));
        print_request_part(miss.at("fork"));
    }
    if (miss.contains("cause")) {
        std::cout << "The cause is " << field_text(miss, "cause") << ". -f turns CRLF into LF, and -bf keeps it.\n";
    }
    if (miss.contains("change")) {
        std::cout << field_text(miss["change"], "summary") << '\n' << field_text(miss["change"], "advice") << '\n';
    }
}

void print_lines(const Json &lines) {
    for (const Json &line : lines) {
        std::cout << format_field(/*key=*/"", line) << '\n';
    }
}

} // namespace

void print_fields_and_models(const Json &report) {
    Json fields = report;
    fields.erase("models");
    print_fields(fields);
    if (!report.at("models").empty()) {
        std::cout << '\n';
        print_table(report.at("models"));
    }
}

void print_stats_report(const Json &report) {
    print_fields_and_models(report);
    std::string uncalibrated;
    for (const Json &model : report.at("models")) {
        if (field_text(model, "calibration").rfind("calibrated", 0) != 0) {
            uncalibrated += (uncalibrated.empty() ? "" : ", ") + field_text(model, "model");
        }
    }
    if (!uncalibrated.empty()) {
        std::cout << "\nUncalibrated, and so stored in more space: " << uncalibrated << '\n';
    }
}

void print_log_report(const Json &report) {
    Json rows = Json::array();
    for (const Json &request : report.at("requests")) {
        rows.push_back(
            {{"time", request.at("time")}, {"model", request.at("model")}, {"prompt", request.at("summary")}});
    }
    if (rows.empty()) {
        std::cout << "no requests are logged\n";
    } else {
        print_table(rows);
    }
}

void print_list_report(const Json &report) {
    const Json &entries = report.at("entries");
    if (entries.empty()) {
        std::cout << "no prompts are stored\n";
    } else {
        print_table(entries);
    }

    const Json &conversations = report.at("conversations");
    if (!conversations.empty()) {
        std::cout << "\nconversations:\n";
        print_table(conversations);
    }
}

void print_why_report(const Json &report) {
    std::cout << field_text(report, "stored_tokens") << " of " << field_text(report, "prompt_tokens")
              << " tokens are stored.\n";
    print_miss_reason(report);
    if (report.contains("probability")) {
        std::cout << "The shared prefix has probability " << field_text(report, "probability")
                  << " in the trie: " << field_text(report, "prefix_bits") << " bits.\n";
    }
    print_difference(report);
    if (report.contains("earlier_miss")) {
        std::cout << "It missed when it was sent, at " << field_text(report["earlier_miss"], "time") << ".\n";
        print_difference(report["earlier_miss"]);
    }
}

void print_verify_report(const Json &report) {
    print_lines(report.at("repairs"));
    print_lines(report.at("skipped"));
    std::cout << report.at("records") << " records checked, " << report.at("repairs").size() << " repairs\n";
}

} // namespace kvseq::cli
