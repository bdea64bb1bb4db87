// Warnings and notes for the user. They go to stderr until the host installs a handler.
#pragma once

#include "base/error.h"

namespace kvseq {

void set_log_handler(kvseq_log_fn handler, void *user);
void log_message(kvseq_log_level level, const std::string &message);

template <class... Parts> void warn(const Parts &...parts) { log_message(KVSEQ_LOG_WARNING, join(parts...)); }
template <class... Parts> void note(const Parts &...parts) { log_message(KVSEQ_LOG_NOTE, join(parts...)); }

// Escapes control characters and invalid UTF-8, so that `text` is one line that cannot drive a terminal.
std::string printable(const std::string &text);

// The offset of the first byte that is not valid UTF-8, or text.size().
size_t valid_utf8_prefix(const std::string &text);

} // namespace kvseq
