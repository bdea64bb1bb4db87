#pragma once

#include <nlohmann/json.hpp>

namespace kvseq {

using Json = nlohmann::ordered_json;

// Never fails: invalid UTF-8 becomes U+FFFD. All else outside ASCII is escaped, terminal controls included.
inline std::string dump(const Json &value) { return value.dump(-1, ' ', true, Json::error_handler_t::replace); }

} // namespace kvseq
