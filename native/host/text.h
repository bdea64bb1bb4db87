// Text files as people and Windows save them.
#pragma once

#include "base/files.h"

namespace kvseq::host {

// Drops a byte order mark, reads UTF-16 that has one, and turns CRLF into LF, so that a prompt has the
// same tokens however it was saved. Throws KVSEQ_ERR_FORMAT for any other encoding, naming `origin`.
std::string clean_text(View bytes, const std::string &origin);

// "-" is standard input.
std::string read_text(const Path &path);

} // namespace kvseq::host
