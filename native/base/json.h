// JSON, through nlohmann/json. That library is slow to compile, so no other header of base/ or store/ includes this
// one.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace kvseq {

// Objects keep their keys in the order of insertion.
using Json = nlohmann::ordered_json;

// Serializes `value` as one line, and never fails. Invalid UTF-8 becomes U+FFFD, and everything outside printable ASCII
// is escaped, so the result cannot control a terminal.
inline std::string dump(const Json &value) {
    return value.dump(/*indent=*/-1, /*indent_char=*/' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

} // namespace kvseq
