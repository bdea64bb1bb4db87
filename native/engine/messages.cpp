#include "engine/messages.h"

namespace kvseq {
namespace {

// The start of the message at tokens[first, last), in lower case. Chat templates name the role there.
std::string heading_of(const Tokens &tokens, size_t first, size_t last, const Tokenizer &tokenizer) {
    constexpr size_t kHeadingBytes = 48;
    std::string heading;
    for (size_t at = first; at < last && heading.size() < kHeadingBytes; ++at) {
        for (const unsigned char letter : tokenizer.piece(tokens[at])) {
            heading += static_cast<char>(std::tolower(letter));
        }
    }
    return heading;
}

bool is_user_heading(const std::string &heading) {
    // Some templates send a tool's result as the user's message.
    if (heading.find("<tool_response>") != std::string::npos) {
        return false;
    }
    const size_t user_at = heading.find("user");
    for (const char *role : {"system", "assistant", "model", "tool", "ipython"}) {
        if (heading.find(role) < user_at) {
            return false;
        }
    }
    return user_at != std::string::npos;
}

} // namespace

std::vector<size_t> MessageEnds::positions_in(const Tokens &tokens) const {
    std::vector<size_t> positions;
    for (size_t i = 0; i < tokens.size(); ++i) {
        if (is_end_token(tokens[i])) {
            positions.push_back(i + 1);
        }
    }
    return positions;
}

size_t last_user_message_end(const Tokens &tokens, const MessageEnds &message_ends, const Tokenizer &tokenizer) {
    std::vector<size_t> ends = message_ends.positions_in(tokens);
    while (!ends.empty()) {
        const size_t last = ends.back();
        ends.pop_back();
        const size_t first = ends.empty() ? 0 : ends.back();
        if (is_user_heading(heading_of(tokens, first, last, tokenizer))) {
            return last;
        }
    }
    return 0;
}

} // namespace kvseq
