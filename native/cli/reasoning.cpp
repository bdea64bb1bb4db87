#include "cli/reasoning.h"

#include <algorithm>
#include <cctype>
#include <optional>

namespace kvseq::cli {
namespace {

struct Match {
    size_t begin, end;
};

size_t skip_spaces(const std::string &text, size_t at) {
    return std::min(text.find_first_not_of(" \t\r\n", at), text.size());
}

// The end of a tag that starts at `at`. Where the tag has whitespace, the text may have any or none.
std::optional<size_t> match_tag(const std::string &text, size_t at, const std::string &tag) {
    for (const char c : tag) {
        if (std::isspace(static_cast<unsigned char>(c))) {
            at = skip_spaces(text, at);
        } else if (at < text.size() && text[at] == c) {
            ++at;
        } else {
            return std::nullopt;
        }
    }
    return at;
}

std::optional<Match> find_tag(const std::string &text, const std::string &tag) {
    for (size_t at = 0; at < text.size(); ++at) {
        if (const auto end = match_tag(text, at, tag); end && *end > at) {
            return Match{at, *end};
        }
    }
    return std::nullopt;
}

void erase_tag(std::string &text, const std::string &tag) {
    while (const auto found = find_tag(text, tag)) {
        text.erase(found->begin, found->end - found->begin);
    }
}

} // namespace

Reply split_reasoning(const std::string &text, const ReasoningTags &tags) {
    Reply reply{"", text};
    if (tags.end.empty()) {
        return reply;
    }
    if (const auto begin = match_tag(text, skip_spaces(text, 0), tags.start)) {
        const std::string rest = text.substr(*begin);
        if (const auto end = find_tag(rest, tags.end)) {
            reply = {rest.substr(0, end->begin), rest.substr(end->end)};
        } else if (!tags.start.empty()) { // it was stopped before the answer
            reply = {rest, ""};
        }
    }
    if (!tags.answer.empty()) {
        // A reply may use its channels in any order, and a template may refuse a field that names one.
        while (const auto found = find_tag(reply.content, tags.answer)) {
            reply.content.erase(0, found->end);
        }
        erase_tag(reply.content, tags.start);
        erase_tag(reply.reasoning, tags.start);
        erase_tag(reply.reasoning, tags.answer);
    }
    return reply;
}

} // namespace kvseq::cli
