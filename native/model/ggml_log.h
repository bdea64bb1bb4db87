// ggml and llama.cpp give the cause of a failure only in their logs. This keeps it, for kvseq's own error messages.
#pragma once

#include <ggml.h>

#include <string>

namespace kvseq {

// A ggml_log_callback that prints nothing, and keeps the first error.
void keep_logged_error(ggml_log_level level, const char *text, void *user);

// Returns ": " and the first error that was logged since the last call, or "" if there was none.
std::string take_logged_error();

} // namespace kvseq
