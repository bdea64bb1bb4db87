#include "engine/tokenizer.h"

#include "base/media.h"

namespace kvseq {
namespace {

// Cutting a text changes only its last few tokens, and certainly fewer than this.
constexpr size_t kTokensChangedByCut = 256;

// The last position up to `at` where a UTF-8 character starts.
size_t character_start(const std::string &text, size_t at) {
    constexpr size_t kMaxContinuationBytes = 3;
    const auto is_continuation = [](char byte) { return (byte & 0xc0) == 0x80; };
    size_t start = at;
    while (start > at - kMaxContinuationBytes && is_continuation(text[start])) {
        --start;
    }
    return start;
}

} // namespace

void require_room(size_t n_tokens, size_t limit, const char *advice) {
    if (n_tokens <= limit) {
        return;
    }
    const bool may_be_cut = n_tokens > limit + kTokensChangedByCut; // by tokenize_start()
    fail(KVSEQ_ERR_ARGUMENT, "the prompt is longer than the context: ", may_be_cut ? "at least " : "", n_tokens,
         " tokens against ", limit, advice);
}

std::string Tokenizer::text(const Tokens &tokens, size_t first, size_t last) const {
    std::string joined;
    for (size_t i = first; i < std::min(last, tokens.size()); ++i) {
        const bool opens_medium = is_media(tokens[i]) && (i == first || starts_medium(tokens[i]));
        joined += opens_medium ? "[media]" : piece(tokens[i]);
    }
    return joined;
}

Tokens Tokenizer::tokenize_start(const std::string &text, size_t n_tokens) const {
    constexpr size_t kBytesPerToken = 8; // more than most text has
    const size_t n_wanted = n_tokens + kTokensChangedByCut;
    for (size_t n_bytes = n_wanted * kBytesPerToken; n_bytes < text.size(); n_bytes *= 2) {
        Tokens tokens = tokenize(text.substr(0, character_start(text, n_bytes)));
        if (tokens.size() > n_wanted) {
            return tokens;
        }
    }
    return tokenize(text);
}

Tokens Tokenizer::tokenize_prompt(const std::string &text, size_t limit, const char *advice) const {
    Tokens tokens = tokenize_start(text, limit);
    require_room(tokens.size(), limit, advice);
    return tokens;
}

} // namespace kvseq
