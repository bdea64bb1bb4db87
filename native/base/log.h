// Warnings and notes for the user. They go to stderr unless the host has installed a handler. Any thread may log.
#pragma once

#include "base/error.h"

#include <string>

namespace kvseq {

// Sends all later messages to `handler`, along with `user`. A null handler sends them to stderr again.
void set_log_handler(kvseq_log_fn handler, void *user);

// Logs `message` as one line, escaped by printable().
void log_message(kvseq_log_level level, const std::string &message);

// These log join(parts...).
template <class... Parts> void warn(const Parts &...parts) { log_message(KVSEQ_LOG_WARNING, join(parts...)); }
template <class... Parts> void note(const Parts &...parts) { log_message(KVSEQ_LOG_NOTE, join(parts...)); }

} // namespace kvseq
