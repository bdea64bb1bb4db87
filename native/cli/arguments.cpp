#include "cli/arguments.h"

#include "base/text.h"
#include "cli/downloads.h"
#include "options/parse.h"

#include <algorithm>
#include <iomanip>

namespace kvseq::cli {
namespace {

struct Flag {
    const char *group, *name, *letter, *value;
    bool is_option;
    const char *help;
};

// clang-format off
constexpr Flag kFlags[] = {
    {"@model", "model", "-m", "GGUF", true, "the model"},
    {"@model", "hf-repo", "-hf", "USER/REPO[:QUANT]", false, "a model in llama.cpp's download cache"},
    {"@model", "threads", "-t", "N", true, "threads (default: one for each performance core)"},
    {"@model", "dir", "", "DIR", false, "the cache's folder (default: $KVSEQ_DIR)"},
    {"@model", "max-size", "", "SIZE", true, "the cache's cap, such as 500M or 20G (default: $KVSEQ_MAX_SIZE)"},
    {"@prompt", "prompt", "-p", "TEXT", false, "the prompt"},
    {"@prompt", "file", "-f", "FILE", false, "a file that holds the text; - for standard input"},
    {"@prompt", "binary-file", "-bf", "FILE", false, "the same, with its bytes as they are: CRLF stays CRLF"},
    {"@cache", "level", "", "LEVEL", true, "lossless, high (default), compact or replay"},
    {"@cache", "namespace", "", "NAME", true, "share entries only within this namespace"},
    {"@cache", "deltas", "", "", true, "code near-duplicate prompts against each other; smaller, and less faithful"},
    {"@cache", "shared", "", "DIR", true, "a shared store to restore from; only warm and cache push publish to it"},
    {"@cache", "shared-timeout", "", "SECONDS", true, "how long to wait for it (default: 10, or 3600 to push or pull)"},
    {"@context", "ctx-size", "-c", "N", true, "context size (default: as much as is needed)"},
    {"@context", "n-gpu-layers", "-ngl", "N", true, "layers on the GPU (default: all); if given and not 0, the codec runs there too"},
    {"@context", "flash-attn", "-fa", "on|off|auto", true, "flash attention (default: auto)"},
    {"@context", "cache-type-k", "-ctk", "TYPE", true, "K cache type (default: f16)"},
    {"@context", "cache-type-v", "-ctv", "TYPE", true, "V cache type (default: f16)"},
    {"@variant", "lora", "", "FILE", true, "a LoRA adapter"},
    {"@variant", "lora-scaled", "", "FILE:SCALE", true, "a LoRA adapter, with a scale"},
    {"@variant", "control-vector", "", "FILE", true, "a control vector"},
    {"@variant", "control-vector-scaled", "", "FILE:SCALE", true, "a control vector, with a scale"},
    {"@variant", "override-kv", "", "KEY=TYPE:VALUE", true, "override the model's metadata; TYPE is int, float, bool or str"},
    {"@variant", "rope-freq-base", "", "X", true, "RoPE base frequency (default: the model's)"},
    {"@variant", "rope-freq-scale", "", "X", true, "RoPE frequency scale (default: the model's)"},
    {"@variant", "rope-scale", "", "N", true, "the same, as the factor by which the context grows"},
    {"@variant", "rope-scaling", "", "none|linear|yarn", true, "RoPE scaling method (default: the model's)"},
    {"@variant", "yarn-orig-ctx", "", "N", true, "YaRN: the context that the model was trained on (default: the model's)"},
    {"@variant", "yarn-ext-factor", "", "X", true, "YaRN: 0 scales every frequency, 1 spares the high ones (default: 1 with yarn)"},
    {"@variant", "yarn-attn-factor", "", "X", true, "YaRN: scales attention (default: the model's)"},
    {"@variant", "yarn-beta-fast", "", "X", true, "YaRN: turns above which a pair is not scaled (default: the model's)"},
    {"@variant", "yarn-beta-slow", "", "X", true, "YaRN: turns below which a pair is fully scaled (default: the model's)"},
    {"@sampling", "predict", "-n", "N", false, "most tokens to generate (default: -1, to the end)"},
    {"@sampling", "temp", "", "T", false, "temperature; 0 is greedy (default: 0.8)"},
    {"@sampling", "seed", "-s", "N", false, "random seed (default: -1, a random one)"},
    {"@drafting", "model-draft", "-md", "GGUF", true, "a draft model"},
    {"@drafting", "spec-type", "", "TYPES", false, "kvseq-trie, draft-simple or none (default: draft-simple with -md)"},
    {"", "reuse-edits", "", "", true, "reuse the stored KV after a short edit; approximate"},
    {"@predictor", "predictor", "", "NAME", true, "linear (default); draft, with -md; or topk, slower than prefill, for compress and measure only"},
    {"@predictor", "top-k", "-k", "K", true, "next tokens that topk evaluates, each at a prefill's cost (default: 4)"},
    {"", "output", "-o", "FILE", false, "the file to write"},
    {"", "kl", "", "X", true, "aim at this next-token KL, in place of a level; needs a profile"},
    {"", "profile", "", "FILE", true, "a profile's file, in place of the cache's own"},
    {"", "text", "", "FILE...", true, "your own text files"},
    {"", "tokens", "", "N", true, "tokens to fit on (default: 16384), or to measure with (2048)"},
    {"", "name", "", "NAME", false, "the conversation to resume or start"},
    {"", "system-prompt", "-sys", "TEXT", false, "the system prompt of a new conversation"},
    {"", "reasoning", "-rea", "on|off|auto", false, "whether the model thinks first, if its template can say (default: auto)"},
    {"", "chat-template-kwargs", "", "JSON", false, "an object of further variables for the chat template"},
    {"", "no-cache", "", "", false, "neither restore nor store"},
    {"", "pin", "", "", false, "keep the entry from eviction"},
    {"", "no-deltas", "", "", false, "store it so that it needs no other prompt, and can be pushed"},
    {"", "json", "", "", false, "print one JSON object"},
};
// clang-format on

bool accepts(const Command &command, const Flag &flag) {
    const std::string listed = join(" ", command.flags, " ");
    return listed.find(join(" ", flag.name, " ")) != std::string::npos ||
           (*flag.group && listed.find(join(" ", flag.group, " ")) != std::string::npos);
}

bool looks_like_flag(const std::string &word) { return word.size() > 1 && word[0] == '-'; }

template <class Parse> auto as_usage(const Parse &parse) {
    try {
        return parse();
    } catch (const Error &error) {
        throw UsageError(error.what());
    }
}

} // namespace

Arguments::Arguments(const Command &command, const std::vector<std::string> &given) {
    for (auto word = given.begin(); word != given.end(); ++word) {
        if (*word == "--") {
            words.insert(words.end(), word + 1, given.end());
            break;
        }
        if (!looks_like_flag(*word)) {
            words.push_back(*word);
            continue;
        }
        const size_t equals = word->find('=');
        const std::string spelling = word->substr(0, equals);
        const Flag *flag = std::find_if(std::begin(kFlags), std::end(kFlags), [&](const Flag &known) {
            return (spelling == known.letter || spelling == join("--", known.name)) && accepts(command, known);
        });
        if (flag == std::end(kFlags) || (!*flag->value && equals != std::string::npos)) {
            throw UsageError("unknown flag " + *word);
        }
        const std::string name = flag->name;
        const auto value_follows = [&] { return word + 1 != given.end() && !looks_like_flag(word[1]); };
        if (equals != std::string::npos) {
            take(name, flag->is_option, word->substr(equals + 1));
        } else if (!*flag->value || (name == "flash-attn" && !value_follows())) {
            take(name, flag->is_option, "on");
        } else if (++word == given.end()) {
            throw UsageError(join(spelling, " needs a value: ", flag->value));
        } else {
            take(name, flag->is_option, *word);
        }
        while (name == "text" && value_follows()) {
            take(name, true, *++word);
        }
    }
    for (const auto &[one, other] : {std::pair{"model", "hf-repo"},
                                     {"prompt", "file"},
                                     {"prompt", "binary-file"},
                                     {"file", "binary-file"},
                                     {"level", "kl"}}) {
        if (has(one) && has(other)) {
            throw UsageError(join("give --", one, " or --", other, ", not both"));
        }
    }
    if (has("dir")) {
        take("directory", true, value("dir"));
    }
    if (has("hf-repo")) {
        take("model", true, find_downloaded(value("hf-repo")).string());
    }
    as_usage([&] { return options.store.open(); }); // checks the environment
}

void Arguments::take(const std::string &flag, bool is_option, const std::string &value) {
    values_[flag] = value;
    if (is_option && kvseq_options_set(&options, flag.c_str(), value.c_str()) != KVSEQ_OK) {
        throw UsageError(kvseq_last_error());
    }
}

std::string Arguments::value(const std::string &flag, const std::string &otherwise) const {
    return has(flag) ? values_.at(flag) : otherwise;
}

double Arguments::number(const std::string &flag, double otherwise, double least, double most) const {
    return has(flag) ? as_usage([&] { return parse_number("--" + flag, value(flag), least, most); }) : otherwise;
}

int64_t Arguments::integer(const std::string &flag, int64_t otherwise, int64_t least, int64_t most) const {
    return has(flag) ? as_usage([&] { return parse_integer("--" + flag, value(flag), least, most); }) : otherwise;
}

void Arguments::require(const std::string &flag) const {
    if (!has(flag)) {
        const Flag *known =
            std::find_if(std::begin(kFlags), std::end(kFlags), [&](const Flag &f) { return flag == f.name; });
        throw UsageError(*known->letter ? join("missing ", known->letter, " ", known->value, " (--", flag, ")")
                                        : join("missing --", flag, " ", known->value));
    }
}

void Arguments::require_words(size_t count, const char *what) const {
    if (words.size() != count) {
        throw UsageError(words.size() < count ? join("missing ", what) : "unexpected argument '" + words[count] + "'");
    }
}

std::string Arguments::prompt() const {
    if (!has_prompt()) {
        throw UsageError("missing the prompt: give -p TEXT or -f FILE");
    }
    std::string text = value("prompt");
    if (has("file")) {
        text = read_prompt(value("file"));
    } else if (has("binary-file")) {
        text = read_prompt_bytes(value("binary-file"));
    }
    if (text.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is empty");
    }
    return text;
}

std::string help_for(const Command &command) {
    std::ostringstream out;
    out << "usage: kvseq " << command.name << " " << command.usage << "\n\n" << command.summary << "\n\n";
    for (const Flag &flag : kFlags) {
        if (accepts(command, flag)) {
            out << "  " << std::left << std::setw(38)
                << join(flag.letter, *flag.letter ? ", --" : "--", flag.name, " ", flag.value) << flag.help << "\n";
        }
    }
    return out.str();
}

} // namespace kvseq::cli
