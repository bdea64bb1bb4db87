// Parses the words that follow a command's name.
#pragma once

#include "cli/flags.h"
#include "options/settings.h"

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace kvseq::cli {

// A mistake in the command line. It has an exit status of its own.
struct UsageError : std::runtime_error {
    using runtime_error::runtime_error;
};

// A parsed command line. Its methods take a flag's long name, without the dashes, and throw UsageError for a flag or a
// value that is missing or wrong.
class Arguments {
  public:
    Arguments(const FlagSet &accepted, const std::vector<std::string> &words);

    // The flags that are options of kvseq.h.
    const kvseq_options &options() const { return options_; }
    kvseq_options &options() { return options_; }
    void set_option(const std::string &name, const std::string &value);
    // The words that are neither flags nor their values.
    const std::vector<std::string> &positionals() const { return positionals_; }

    bool has(const std::string &flag) const { return values_.count(flag) != 0; }

    // These three return the flag's last value, or `fallback` if the flag was not given.
    std::string value(const std::string &flag, const std::string &fallback = "") const;
    double number(const std::string &flag, double fallback, double min, double max) const;
    int64_t integer(const std::string &flag, int64_t fallback, int64_t min, int64_t max) const;

    void require(const std::string &flag) const;
    // Requires exactly `count` positionals. `description` says what is missing if there are fewer.
    void require_positionals(size_t count, const std::string &description) const;
    void require_no_positionals() const { require_positionals(0, ""); }

    bool has_prompt() const;
    // Returns the text of -p or -sys, or reads the file of -f, -bf or -sysf. Throws an Error if the text is unreadable
    // or empty.
    std::string prompt() const;

  private:
    // Reads the flag at words[index] and its values. Returns the index of the word after them.
    size_t parse_flag(const FlagSet &accepted, const std::vector<std::string> &words, size_t index);
    void set_flag(const Flag &flag, const std::string &value);
    void forbid_both(const std::string &flag, const std::string &other_flag) const;

    kvseq_options options_;
    std::vector<std::string> positionals_;
    std::map<std::string, std::string> values_;
};

} // namespace kvseq::cli
