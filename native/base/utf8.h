// Checking UTF-8, and making arbitrary bytes safe to print.
#pragma once

#include <cstddef>
#include <string>

namespace kvseq {

// Returns the offset of the first byte that is not part of valid UTF-8, or text.size() if there is none.
size_t valid_utf8_prefix(const std::string &text);

// Escapes control characters and invalid UTF-8, so that the result is one line and cannot control a terminal.
std::string printable(const std::string &text);

} // namespace kvseq
