// The ggml types that a KV cache can have: the values of llama.cpp's --cache-type-k and --cache-type-v.
#pragma once

#include <ggml.h>

#include <string>

namespace kvseq {

// Throws KVSEQ_ERR_ARGUMENT for a name that is no cache type.
ggml_type parse_cache_type(const std::string &name);

// These two take any number, since it may have been read from a state.
bool is_cache_type(int32_t type);
// Returns "other" for a number that is no cache type. The names are stored, as parts of an identity.
const char *cache_type_name(int32_t type);

} // namespace kvseq
