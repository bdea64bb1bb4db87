// Text files as people and Windows save them.
#pragma once

#include "base/files.h"

namespace kvseq {

// Drops a byte order mark, reads UTF-16 that has one, and turns CRLF into LF, so that a prompt has the
// same tokens however it was saved. Throws KVSEQ_ERR_FORMAT for any other encoding, naming `origin`.
std::string clean_text(View bytes, const std::string &origin);

// "-" is standard input. It stops after `most` bytes.
std::string read_bytes(const Path &path, size_t most = SIZE_MAX);
std::string read_text(const Path &path);

// A prompt's bytes. Throws KVSEQ_ERR_ARGUMENT past 64 MiB, which is more than the largest context can hold.
std::string read_prompt_bytes(const Path &path);
// The same, as clean text.
std::string read_prompt(const Path &path);
// What to call the file in a message.
std::string origin_of(const Path &path);

} // namespace kvseq
