#include "cli/control_tokens.h"

#include "base/error.h"

#include <algorithm>
#include <string_view>

namespace kvseq::cli {
namespace {

// U+FDD0 is a noncharacter, which Unicode reserves for a program's internal use.
constexpr std::string_view kQuote = "\xef\xb7\x90";

// Puts replacement(spelling) in place of each control token that the text spells.
template <class Replacement>
std::string replace_control_tokens(const LlamaTokenizer &tokenizer, const std::string &text,
                                   const Replacement &replacement) {
    std::string result;
    size_t n_copied = 0;
    for (const llama_token token : tokenizer.tokenize_part(text)) {
        const bool is_control = tokenizer.visible_piece(token).empty();
        if (!is_control) {
            continue;
        }
        const std::string spelling = tokenizer.piece(token);
        const size_t position = text.find(spelling, n_copied);
        if (position != std::string::npos) {
            result += text.substr(n_copied, position - n_copied);
            result += replacement(spelling);
            n_copied = position + spelling.size();
        }
    }
    return result + text.substr(n_copied);
}

std::string without_quotes(std::string text) {
    size_t position = text.find(kQuote);
    while (position != std::string::npos) {
        text.erase(position, kQuote.size());
        position = text.find(kQuote, position);
    }
    return text;
}

// Removes the quotes, and marks what was between them as input.
std::vector<RenderedPart> unquote(const std::vector<RenderedPart> &parts) {
    std::vector<RenderedPart> result;
    for (const RenderedPart &part : parts) {
        if (part.is_input) {
            result.push_back({without_quotes(part.text), /*is_input=*/true});
            continue;
        }
        bool is_quoted = false;
        size_t begin = 0;
        while (begin < part.text.size()) {
            const size_t end = std::min(part.text.find(kQuote, begin), part.text.size());
            result.push_back({part.text.substr(begin, end - begin), is_quoted});
            begin = end + kQuote.size();
            is_quoted = !is_quoted;
        }
    }
    return result;
}

bool spells_control_token(const LlamaTokenizer &tokenizer, const std::string &text) {
    return tokenizer.tokenize_part(text) != tokenizer.tokenize_literally(text);
}

void append_tokens(Tokens &tokens, const Tokens &more) { tokens.insert(tokens.end(), more.begin(), more.end()); }

} // namespace

Json quote_control_tokens(const LlamaTokenizer &tokenizer, const Json &messages) {
    const auto quote = [](const std::string &spelling) { return join(kQuote, spelling, kQuote); };
    Json quoted = Json::parse(dump(messages)); // dump() replaces invalid UTF-8.
    for (Json &message : quoted) {
        const std::string content = without_quotes(message.at("content").get<std::string>());
        message["content"] = replace_control_tokens(tokenizer, content, quote);
    }
    return quoted;
}

// Other front ends tokenize the whole prompt in one call. To get the same tokens, and so share their stored KV, the
// text is split only around input that spells a control token.
Tokens tokenize_rendered(const LlamaTokenizer &tokenizer, const std::vector<RenderedPart> &parts) {
    Tokens tokens;
    std::string pending;
    for (const RenderedPart &part : unquote(parts)) {
        if (part.is_input && spells_control_token(tokenizer, part.text)) {
            append_tokens(tokens, tokenizer.tokenize_part(pending));
            pending.clear();
            append_tokens(tokens, tokenizer.tokenize_literally(part.text));
        } else {
            pending += part.text;
        }
    }
    append_tokens(tokens, tokenizer.tokenize_part(pending));
    return tokens;
}

std::string without_control_tokens(const LlamaTokenizer &tokenizer, const std::string &markup) {
    return replace_control_tokens(tokenizer, markup, [](const std::string &) { return ""; });
}

} // namespace kvseq::cli
