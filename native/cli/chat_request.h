// Reads the JSON body of a request to /v1/chat/completions.
#pragma once

#include "base/json.h"

#include <optional>
#include <string>

namespace kvseq::cli {

// Copying and rendering a value recurse, so JSON for which this is true could overflow the stack.
bool is_nested_too_deeply(const std::string &json);

// Returns nothing if the text is no chat request, and so is a prompt of its own. A request is an object whose
// "messages" start with one that has a "role", or is such an array alone.
//
// Throws KVSEQ_ERR_FORMAT for a request that kvseq cannot render. `origin` names the text in messages.
std::optional<Json> parse_chat_request(const std::string &text, const std::string &origin);

// Returns a field of an object. As in llama-server, one that is absent or has another type counts as `fallback`.
Json field_or(const Json &object, const char *key, const Json &fallback);

} // namespace kvseq::cli
