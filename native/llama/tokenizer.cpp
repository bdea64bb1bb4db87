#include "llama/tokenizer.h"

#include "base/log.h"
#include "base/utf8.h"

namespace kvseq {
namespace {

// The two flags are llama_tokenize()'s.
Tokens tokenize_text(const llama_vocab *vocabulary, const std::string &text, bool add_special, bool parse_special) {
    if (const size_t n_valid = valid_utf8_prefix(text); n_valid < text.size()) {
        fail(KVSEQ_ERR_FORMAT, "the text is not valid UTF-8 at byte ", n_valid);
    }
    if (text.size() > INT32_MAX / 2) {
        fail(KVSEQ_ERR_FORMAT, "the text is too long");
    }
    const auto fill = [&](Tokens &tokens) {
        return libllama().llama_tokenize(vocabulary, text.data(), static_cast<int32_t>(text.size()), tokens.data(),
                                         static_cast<int32_t>(tokens.size()), add_special, parse_special);
    };
    constexpr size_t kRoomForSpecialTokens = 4;
    Tokens tokens(text.size() + kRoomForSpecialTokens);
    int32_t count = fill(tokens);
    if (count < 0) { // it needs that many
        tokens.resize(-count);
        count = fill(tokens);
    }
    tokens.resize(count);
    return tokens;
}

// `special` is llama_token_to_piece()'s.
std::string token_text(const llama_vocab *vocabulary, int32_t token, bool special) {
    const LlamaApi &llama = libllama();
    if (token < 0 || token >= llama.llama_vocab_n_tokens(vocabulary)) {
        return {};
    }
    const int32_t size = -llama.llama_token_to_piece(vocabulary, token, nullptr, 0, /*lstrip=*/0, special);
    std::string text(size, '\0');
    llama.llama_token_to_piece(vocabulary, token, text.data(), size, /*lstrip=*/0, special);
    return text;
}

} // namespace

Tokens LlamaTokenizer::tokenize(const std::string &text) const {
    return tokenize_text(vocabulary_, text, /*add_special=*/true, /*parse_special=*/true);
}

Tokens LlamaTokenizer::tokenize_part(const std::string &text) const {
    return tokenize_text(vocabulary_, text, /*add_special=*/false, /*parse_special=*/true);
}

Tokens LlamaTokenizer::tokenize_literally(const std::string &text) const {
    return tokenize_text(vocabulary_, text, /*add_special=*/false, /*parse_special=*/false);
}

std::string LlamaTokenizer::piece(int32_t token) const { return token_text(vocabulary_, token, /*special=*/true); }

std::string LlamaTokenizer::visible_piece(int32_t token) const {
    return token_text(vocabulary_, token, /*special=*/false);
}

std::set<int32_t> LlamaTokenizer::message_end_tokens() const {
    const LlamaApi &llama = libllama();
    const bool has_text = llama.llama_vocab_type(vocabulary_) != LLAMA_VOCAB_TYPE_NONE;
    // gpt-oss goes on after <|end|>, from its reasoning to its answer, so llama.cpp does not end generation there.
    const auto is_end_markup = [&](int32_t token) {
        const bool is_special = (llama.llama_vocab_get_attr(vocabulary_, token) & LLAMA_TOKEN_ATTR_NORMAL) == 0;
        return is_special && piece(token) == "<|end|>";
    };
    std::set<int32_t> tokens;
    const int32_t n_tokens = llama.llama_vocab_n_tokens(vocabulary_);
    for (int32_t token = 0; token < n_tokens; ++token) {
        if (llama.llama_vocab_is_eog(vocabulary_, token) || (has_text && is_end_markup(token))) {
            tokens.insert(token);
        }
    }
    return tokens;
}

} // namespace kvseq
