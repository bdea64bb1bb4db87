#include "base/media.h"

#include <algorithm>

namespace kvseq {

// The tokens after the name all differ, or the codec would take them for one token that repeats.
Tokens medium_tokens(const Digest &name, size_t n_tokens) {
    constexpr uint32_t kNameBits = 0x3fffffff;
    constexpr uint32_t kFirstMark = 0x80000000;
    constexpr uint32_t kLaterMark = 0xc0000000;
    Tokens tokens;
    for (uint32_t i = 0; i < n_tokens; ++i) {
        const auto word = load<uint32_t>(&name.bytes[i % kNameTokens * sizeof(uint32_t)]);
        tokens.push_back(static_cast<int32_t>(((word + i) & kNameBits) | (i == 0 ? kFirstMark : kLaterMark)));
    }
    return tokens;
}

size_t first_medium(const Tokens &tokens) {
    return std::find_if(tokens.begin(), tokens.end(), starts_medium) - tokens.begin();
}

size_t outside_media(const Tokens &tokens, size_t position) {
    while (position > 0 && position < tokens.size() && is_media(tokens[position]) && !starts_medium(tokens[position])) {
        --position;
    }
    return position;
}

} // namespace kvseq
