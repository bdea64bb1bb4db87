// Finds which message or tool of a chat request lies at a position in its prompt.
#pragma once

#include "base/json.h"
#include "cli/request_renderer.h"

#include <string>

namespace kvseq::cli {

// Returns {"message": {"index", "role"}} or {"tool": {"index", "name"}} for a token of the request's `prompt`. "place"
// is "in" that part, or else "before" or "after" it, in the template's own text. The object is empty if the template
// shows no part.
//
// The token is the first of the last `n_to_end`. It is counted from the end, since the store may have the text before
// it in other tokens.
Json find_request_part(const RequestRenderer &renderer, const Json &request, const std::string &prompt,
                       size_t n_to_end);

} // namespace kvseq::cli
