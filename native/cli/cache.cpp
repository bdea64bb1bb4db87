// `kvseq cache ACTION`: checks the command line, and leaves the work to kvseq_manage().
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/c_api.h"
#include "cli/cache_reports.h"
#include "cli/commands.h"
#include "cli/given_prompt.h"
#include "cli/progress_line.h"
#include "cli/report.h"

#include <filesystem>

namespace kvseq::cli {
namespace {

// What an action applies to.
enum class ActionScope : uint8_t {
    whole_cache,
    entry,  // One stored entry, named by its id or by a model and a prompt.
    prompt, // A model and a prompt, which need not be stored.
};

struct CacheAction {
    const char *name;
    ActionScope scope;
    ReportPrinter print;
};

constexpr CacheAction kCacheActions[] = {
    {"stats", ActionScope::whole_cache, print_stats_report},
    {"log", ActionScope::whole_cache, print_log_report},
    {"compact", ActionScope::whole_cache, print_fields_and_models},
    {"list", ActionScope::whole_cache, print_list_report},
    {"verify", ActionScope::whole_cache, print_verify_report},
    {"purge", ActionScope::whole_cache, print_fields},
    {"why", ActionScope::prompt, print_why_report},
    {"pull", ActionScope::prompt, print_fields},
    {"pin", ActionScope::entry, print_fields},
    {"unpin", ActionScope::entry, print_fields},
    {"remove", ActionScope::entry, print_fields},
    {"push", ActionScope::entry, print_fields},
};

const CacheAction &find_cache_action(const Arguments &arguments) {
    if (arguments.positionals().empty() || arguments.positionals().front().empty()) {
        throw UsageError("missing the action");
    }
    const std::string &name = arguments.positionals().front();
    for (const CacheAction &action : kCacheActions) {
        if (name == action.name) {
            return action;
        }
    }
    throw UsageError("unknown action '" + name + "'");
}

void require_shared_store_for(const Arguments &arguments, const std::string &action) {
    if (action == "push" || action == "pull") {
        arguments.require("shared");
    }
}

// Without this note, `why` could report a hit for a file that misses when a client sends its bytes.
void note_crlf_line_ends(const Path &file) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(file, ignored)) {
        return; // A pipe cannot be read twice.
    }
    if (read_prompt_bytes(file).find("\r\n") != std::string::npos) {
        note(file.string(), " has CRLF line ends, which -f turns into LF; -bf takes it as a client would send it");
    }
}

void name_part_at_fork(const GivenPrompt &given, size_t n_prompt, Json &miss) {
    if (miss.contains("fork")) {
        miss["fork"].update(given.part_before_end(n_prompt - miss["fork"].at("token").get<size_t>()));
    }
}

void keep_last_requests(const Arguments &arguments, Json &requests) {
    constexpr int64_t kPrintedRequests = 20;
    const size_t count = arguments.integer("count", arguments.has("json") ? INT32_MAX : kPrintedRequests, 1, INT32_MAX);
    requests.erase(requests.begin(), requests.end() - std::min(count, requests.size()));
}

// These three check the command line for one way of saying what the action applies to, and return the report.

Json manage_whole_cache(const Arguments &arguments, const std::string &action) {
    arguments.require_positionals(1, "the action");
    // A purge that ignored -m would remove far more than was meant.
    const bool is_partial_purge = action == "purge" && (arguments.has("model") || arguments.has("namespace"));
    if (arguments.has_prompt() || is_partial_purge) {
        throw UsageError("`cache " + action + "` covers the whole cache");
    }
    if (action == "compact") {
        return run_with_progress(kvseq_compact, arguments.options());
    }
    ReportBuffer buffer;
    check(kvseq_manage(&arguments.options(), action.c_str(), /*id=*/nullptr, /*prompt=*/nullptr, 0, buffer.out()));
    Json report = buffer.parse();
    if (action == "log") {
        keep_last_requests(arguments, report.at("requests"));
    }
    return report;
}

Json manage_by_id(const Arguments &arguments, const std::string &action) {
    arguments.require_positionals(2, "an entry's id, or a model and a prompt");
    require_shared_store_for(arguments, action);
    const std::string &id = arguments.positionals()[1];
    ReportBuffer report;
    check(kvseq_manage(&arguments.options(), action.c_str(), id.c_str(), /*prompt=*/nullptr, 0, report.out()));
    return report.parse();
}

Json manage_by_prompt(Arguments arguments, const std::string &action) {
    arguments.require_positionals(1, "the action");
    arguments.require("model");
    require_shared_store_for(arguments, action);
    const GivenPrompt given(arguments);
    const std::string &text = given.text();
    ReportBuffer buffer;
    check(kvseq_manage(&arguments.options(), action.c_str(), /*id=*/nullptr, text.data(), text.size(), buffer.out()));
    Json report = buffer.parse();
    if (action == "why" && given.is_request()) {
        name_part_at_fork(given, report.at("prompt_tokens"), report);
        if (report.contains("earlier_miss")) {
            name_part_at_fork(given, report.at("prompt_tokens"), report["earlier_miss"]);
        }
    } else if (action == "why" && arguments.has("file")) {
        note_crlf_line_ends(arguments.value("file"));
    }
    return report;
}

} // namespace

int cache_command(const Arguments &arguments) {
    const CacheAction &action = find_cache_action(arguments);
    const std::string name = action.name;

    Json report;
    if (action.scope == ActionScope::whole_cache) {
        report = manage_whole_cache(arguments, name);
    } else if (action.scope == ActionScope::entry && !arguments.has_prompt()) {
        report = manage_by_id(arguments, name);
    } else {
        report = manage_by_prompt(arguments, name);
    }
    print_report(arguments, report, action.print);
    return kExitSuccess;
}

} // namespace kvseq::cli
