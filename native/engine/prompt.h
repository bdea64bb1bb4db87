// What a host asks the cache about.
#pragma once

#include "base/media.h"

namespace kvseq {

struct Prompt {
    Tokens tokens; // those of images and audio are negative

    size_t size() const { return tokens.size(); }
    bool empty() const { return tokens.empty(); }
    Tokens prefix(size_t n_tokens) const { return prefix_of(tokens, n_tokens); }

    bool has_media() const { return has_media(0, size()); }
    bool has_media(size_t first, size_t last) const {
        return first < last && std::any_of(tokens.data() + first, tokens.data() + last, is_media);
    }
};

} // namespace kvseq
