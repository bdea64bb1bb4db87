#include "cli/arguments.h"

#include "base/error.h"
#include "base/text.h"
#include "cli/downloads.h"
#include "options/parse.h"

#include <algorithm>
#include <array>

namespace kvseq::cli {
namespace {

// Each gives a whole prompt.
constexpr std::array kPromptFlags = {"prompt", "file", "binary-file", "system-prompt", "system-prompt-file"};

// A lone "-" is no flag: it names standard input or output.
bool looks_like_flag(const std::string &word) { return word.size() > 1 && word[0] == '-'; }

bool has_value_at(const std::vector<std::string> &words, size_t index) {
    return index < words.size() && !looks_like_flag(words[index]);
}

// Returns null if no accepted flag is spelled that way.
const Flag *find_flag(const FlagSet &accepted, const std::string &spelling) {
    for (const Flag &flag : all_flags()) {
        const bool matches = spelling == flag.short_form || spelling == "--" + flag.name;
        if (matches && accepted.contains(flag)) {
            return &flag;
        }
    }
    return nullptr;
}

// Returns parse(), and turns its Error into a UsageError.
template <class Parse> auto as_usage_error(const Parse &parse) {
    try {
        return parse();
    } catch (const Error &error) {
        throw UsageError(error.what());
    }
}

} // namespace

Arguments::Arguments(const FlagSet &accepted, const std::vector<std::string> &words) {
    bool flags_have_ended = false;
    size_t index = 0;
    while (index < words.size()) {
        const std::string &word = words[index];
        if (flags_have_ended || !looks_like_flag(word)) {
            positionals_.push_back(word);
            ++index;
        } else if (word == "--") {
            flags_have_ended = true;
            ++index;
        } else {
            index = parse_flag(accepted, words, index);
        }
    }

    forbid_both("model", "hf-repo");
    for (size_t first = 0; first < kPromptFlags.size(); ++first) {
        for (size_t second = first + 1; second < kPromptFlags.size(); ++second) {
            forbid_both(kPromptFlags[first], kPromptFlags[second]);
        }
    }
    forbid_both("chat-template", "chat-template-file");
    forbid_both("jinja", "no-jinja");
    forbid_both("level", "kl");

    if (has("dir")) {
        set_option("directory", value("dir"));
    }
    if (has("hf-repo")) {
        set_flag(flag_named("model"), find_downloaded_model(value("hf-repo")).string());
    }
    // Opening the store touches no file, but it checks KVSEQ_DIR and KVSEQ_MAX_SIZE.
    as_usage_error([&] { return options_.store.open(); });
}

size_t Arguments::parse_flag(const FlagSet &accepted, const std::vector<std::string> &words, size_t index) {
    const std::string &word = words[index];
    const size_t equals = word.find('=');
    const bool has_attached_value = equals != std::string::npos;
    const std::string spelling = word.substr(0, equals);
    const Flag *flag = find_flag(accepted, spelling);
    if (!flag || (has_attached_value && !flag->takes_value())) {
        throw UsageError("unknown flag " + word);
    }

    size_t next = index + 1;
    if (has_attached_value) {
        set_flag(*flag, word.substr(equals + 1));
    } else if (!flag->takes_value() || (flag->value_is_optional() && !has_value_at(words, next))) {
        set_flag(*flag, "on");
    } else if (next < words.size()) {
        // The value may look like a flag, as in `-n -1`.
        set_flag(*flag, words[next]);
        ++next;
    } else {
        throw UsageError(join(spelling, " needs a value: ", flag->value_name));
    }

    while (flag->takes_many_values() && has_value_at(words, next)) {
        set_flag(*flag, words[next]);
        ++next;
    }
    return next;
}

void Arguments::set_flag(const Flag &flag, const std::string &value) {
    values_[flag.name] = value;
    if (flag.reader == FlagReader::library) {
        set_option(flag.name, value);
    }
}

void Arguments::set_option(const std::string &name, const std::string &value) {
    if (kvseq_options_set(&options_, name.c_str(), value.c_str()) != KVSEQ_OK) {
        throw UsageError(kvseq_last_error());
    }
}

void Arguments::forbid_both(const std::string &flag, const std::string &other_flag) const {
    if (has(flag) && has(other_flag)) {
        throw UsageError(join("give --", flag, " or --", other_flag, ", not both"));
    }
}

std::string Arguments::value(const std::string &flag, const std::string &fallback) const {
    return has(flag) ? values_.at(flag) : fallback;
}

double Arguments::number(const std::string &flag, double fallback, double min, double max) const {
    if (!has(flag)) {
        return fallback;
    }
    return as_usage_error([&] { return parse_number("--" + flag, value(flag), min, max); });
}

int64_t Arguments::integer(const std::string &flag, int64_t fallback, int64_t min, int64_t max) const {
    if (!has(flag)) {
        return fallback;
    }
    return as_usage_error([&] { return parse_integer("--" + flag, value(flag), min, max); });
}

void Arguments::require(const std::string &flag) const {
    if (has(flag)) {
        return;
    }
    const Flag &missing = flag_named(flag);
    if (missing.short_form.empty()) {
        throw UsageError(join("missing --", flag, " ", missing.value_name));
    }
    throw UsageError(join("missing ", missing.short_form, " ", missing.value_name, " (--", flag, ")"));
}

void Arguments::require_positionals(size_t count, const std::string &description) const {
    if (positionals_.size() < count) {
        throw UsageError("missing " + description);
    }
    if (positionals_.size() > count) {
        throw UsageError("unexpected argument '" + positionals_[count] + "'");
    }
}

bool Arguments::has_prompt() const {
    return std::any_of(kPromptFlags.begin(), kPromptFlags.end(), [&](const char *flag) { return has(flag); });
}

std::string Arguments::prompt() const {
    std::string text;
    if (has("prompt")) {
        text = value("prompt");
    } else if (has("file")) {
        text = read_prompt(value("file"));
    } else if (has("binary-file")) {
        text = read_prompt_bytes(value("binary-file"));
    } else if (has("system-prompt")) {
        text = value("system-prompt");
    } else if (has("system-prompt-file")) {
        text = read_prompt(value("system-prompt-file"));
    } else {
        throw UsageError("missing the prompt: give -p TEXT or -f FILE");
    }
    if (text.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is empty");
    }
    return text;
}

} // namespace kvseq::cli
