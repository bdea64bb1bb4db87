// Turns the text of an option into its value. Each parser throws KVSEQ_ERR_ARGUMENT for text that it cannot read, and
// `what` names the option in that error.
#pragma once

#include "base/files.h"

#include <cstdint>
#include <optional>
#include <string>

namespace kvseq {

double parse_number(const std::string &what, const std::string &text, double min, double max);
int64_t parse_integer(const std::string &what, const std::string &text, int64_t min, int64_t max);
Path parse_path(const std::string &what, const std::string &text);

// Reads "on", "off" and their synonyms. Returns nothing for "auto".
std::optional<bool> parse_switch(const std::string &what, const std::string &text);

// Reads "500M", "500MB", "1.5 GiB" or "2g". K, M, G and T are powers of 1000, and KiB and so on are powers of 1024.
uint64_t parse_size(const std::string &text);
// Whether the text is such a size but for being zero, as "0" and "0 GB" are.
bool is_zero_size(const std::string &text);
// Writes a size in powers of 1000, such as "1.5 GB".
std::string format_size(double bytes);

// The value of an environment variable, or "" if it is not set.
std::string environment(const char *name);

} // namespace kvseq
