// How metadata overrides are written into an identity.
#pragma once

#include "base/json.h"
#include "options/model_options.h"

namespace kvseq {

// The overrides as llama.cpp reads them: sorted by key, the first for each key, and floats in single precision.
Json canonical_overrides(const std::vector<MetadataOverride> &overrides);

// The first release hashed each override as its host had spelled it. These give those texts again, so that its
// entries are still found.
std::vector<std::string> overrides_as_python_spelled(const std::vector<MetadataOverride> &overrides);
std::vector<std::string> overrides_as_server_spelled(const std::vector<MetadataOverride> &overrides);

} // namespace kvseq
