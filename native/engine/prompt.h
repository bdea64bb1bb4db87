// What a host asks the cache about.
#pragma once

#include "base/bytes.h"

namespace kvseq {

struct Prompt {
    Tokens tokens;

    size_t size() const { return tokens.size(); }
    bool empty() const { return tokens.empty(); }
    Tokens prefix(size_t n_tokens) const { return prefix_of(tokens, n_tokens); }

    // A host marks the positions of an image or of audio with negative tokens.
    bool has_media() const {
        return std::any_of(tokens.begin(), tokens.end(), [](int32_t token) { return token < 0; });
    }
};

} // namespace kvseq
