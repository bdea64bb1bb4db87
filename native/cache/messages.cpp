#include "cache/messages.h"

#include "llama/model.h"

namespace kvseq {
namespace {

// gpt-oss goes on after this token, from its reasoning to its answer, so llama.cpp does not stop generating at it.
bool is_end_markup(const llama_vocab *vocabulary, int32_t token) {
    return (libllama().llama_vocab_get_attr(vocabulary, token) & LLAMA_TOKEN_ATTR_NORMAL) == 0 &&
           piece_of(vocabulary, token, true) == "<|end|>";
}

} // namespace

Messages::Messages(const llama_vocab *vocabulary) : vocabulary_(vocabulary) {
    const bool has_text = libllama().llama_vocab_type(vocabulary) != LLAMA_VOCAB_TYPE_NONE;
    for (int32_t token = 0, count = libllama().llama_vocab_n_tokens(vocabulary); token < count; ++token) {
        if (libllama().llama_vocab_is_eog(vocabulary, token) || (has_text && is_end_markup(vocabulary, token))) {
            end_tokens_.insert(token);
        }
    }
}

std::vector<size_t> Messages::ends(const Tokens &tokens) const {
    std::vector<size_t> found;
    for (size_t i = 0; i < tokens.size(); ++i) {
        if (end_tokens_.count(tokens[i])) {
            found.push_back(i + 1);
        }
    }
    return found;
}

size_t Messages::last_user_end(const Tokens &tokens) const {
    const std::vector<size_t> all = ends(tokens);
    for (size_t i = all.size(); i-- > 0;) {
        if (is_from_user(tokens, i ? all[i - 1] : 0, all[i])) {
            return all[i];
        }
    }
    return 0;
}

// Templates name the role first. Some send a tool's result as the user's, inside <tool_response>.
bool Messages::is_from_user(const Tokens &tokens, size_t begin, size_t end) const {
    constexpr size_t kHeadingBytes = 48;
    std::string heading;
    for (size_t at = begin; at < end && heading.size() < kHeadingBytes; ++at) {
        heading += piece_of(vocabulary_, tokens[at], true);
    }
    std::transform(heading.begin(), heading.end(), heading.begin(), [](unsigned char c) { return std::tolower(c); });
    constexpr std::array kOtherRoles{"system", "assistant", "model", "tool", "ipython"};
    const auto comes_later = [&](const char *role) { return heading.find("user") < heading.find(role); };
    return std::all_of(kOtherRoles.begin(), kOtherRoles.end(), comes_later) &&
           heading.find("<tool_response>") == std::string::npos;
}

} // namespace kvseq
