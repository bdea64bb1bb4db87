// The command line. Flags are spelled as llama.cpp spells them.
#pragma once

#include "options/settings.h"

#include <map>

namespace kvseq::cli {

// Exit status 2.
struct UsageError : std::runtime_error {
    using runtime_error::runtime_error;
};

struct Arguments;

struct Command {
    const char *name, *usage, *summary;
    const char *flags; // long names and @groups, separated by spaces
    int (*run)(const Arguments &);
};

struct Arguments {
    kvseq_options options; // the flags that kvseq.h knows
    std::vector<std::string> words;

    Arguments(const Command &command, const std::vector<std::string> &given);

    bool has(const std::string &flag) const { return values_.count(flag) != 0; }
    std::string value(const std::string &flag, const std::string &otherwise = "") const;
    // These throw UsageError.
    double number(const std::string &flag, double otherwise, double least, double most) const;
    int64_t integer(const std::string &flag, int64_t otherwise, int64_t least, int64_t most) const;
    void require(const std::string &flag) const;
    void require_words(size_t count, const char *what) const;
    bool has_prompt() const { return has("prompt") || has("file") || has("binary-file"); }
    // From -p, -f or -bf.
    std::string prompt() const;

  private:
    void take(const std::string &flag, bool is_option, const std::string &value);

    std::map<std::string, std::string> values_;
};

std::string help_for(const Command &command);

} // namespace kvseq::cli
