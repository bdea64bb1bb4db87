// Reads prompts and other text, in the encodings that editors and Windows save them in. Wherever a function takes a
// path, "-" means standard input.
#pragma once

#include "base/bytes.h"
#include "base/files.h"

#include <cstdint>
#include <string>

namespace kvseq {

// Normalizes text, so that a prompt has the same tokens however it was saved. The input is UTF-8, or UTF-16 with a byte
// order mark. The result is UTF-8 without the mark, and with LF for each CRLF.
//
// Throws KVSEQ_ERR_FORMAT for any other encoding, or for a zero byte. The message names `origin` and the line.
std::string clean_text(View bytes, const std::string &origin);

// Reads a file as it is, up to `max_bytes`.
std::string read_bytes(const Path &path, size_t max_bytes = SIZE_MAX);

// Reads a file, and normalizes it with clean_text().
std::string read_text(const Path &path);

// Reads a prompt as it is. Throws KVSEQ_ERR_ARGUMENT if it is over 64 MiB, which is more than any context can hold.
std::string read_prompt_bytes(const Path &path);

// Reads a prompt within the same limit, and normalizes it with clean_text().
std::string read_prompt(const Path &path);

// Returns what a message should call the file.
std::string origin_of(const Path &path);

} // namespace kvseq
