#include "cli/reasoning.h"

#include <algorithm>
#include <cctype>
#include <optional>

namespace kvseq::cli {
namespace {

struct TagMatch {
    size_t begin = 0;
    size_t end = 0;
};

size_t skip_whitespace(const std::string &text, size_t position) {
    return std::min(text.find_first_not_of(" \t\r\n", position), text.size());
}

// If the tag starts at `position`, returns where it ends. Where the tag has whitespace, the text may have any or none.
std::optional<size_t> match_tag_at(const std::string &text, size_t position, const std::string &tag) {
    for (const char expected : tag) {
        if (std::isspace(static_cast<unsigned char>(expected))) {
            position = skip_whitespace(text, position);
        } else if (position < text.size() && text[position] == expected) {
            ++position;
        } else {
            return std::nullopt;
        }
    }
    return position;
}

// Returns the tag's first match that is not empty.
std::optional<TagMatch> find_tag(const std::string &text, const std::string &tag) {
    for (size_t begin = 0; begin < text.size(); ++begin) {
        const std::optional<size_t> end = match_tag_at(text, begin, tag);
        if (end && *end > begin) {
            return TagMatch{begin, *end};
        }
    }
    return std::nullopt;
}

void erase_every_tag(std::string &text, const std::string &tag) {
    while (const std::optional<TagMatch> match = find_tag(text, tag)) {
        text.erase(match->begin, match->end - match->begin);
    }
}

SplitReply split_at_tags(const std::string &text, const ReasoningTags &tags) {
    SplitReply reply;
    const std::optional<size_t> reasoning_begin = match_tag_at(text, skip_whitespace(text, 0), tags.start);
    if (!reasoning_begin) {
        reply.answer = text;
        return reply;
    }
    const std::string after_start = text.substr(*reasoning_begin);
    const std::optional<TagMatch> end_tag = find_tag(after_start, tags.end);
    if (end_tag) {
        reply.reasoning = after_start.substr(0, end_tag->begin);
        reply.answer = after_start.substr(end_tag->end);
    } else if (tags.start.empty()) {
        reply.answer = text; // No tag shows that the model reasoned at all.
    } else {
        reply.reasoning = after_start; // The reply was stopped before its answer.
    }
    return reply;
}

// A reply may use its channels in any order, and a template may refuse a field that still names a channel. The answer
// is what follows the last answer tag.
void remove_channel_tags(SplitReply &reply, const ReasoningTags &tags) {
    while (const std::optional<TagMatch> match = find_tag(reply.answer, tags.answer)) {
        reply.answer.erase(0, match->end);
    }
    erase_every_tag(reply.answer, tags.start);
    erase_every_tag(reply.reasoning, tags.start);
    erase_every_tag(reply.reasoning, tags.answer);
}

} // namespace

SplitReply split_reasoning(const std::string &text, const ReasoningTags &tags) {
    if (tags.end.empty()) {
        return {/*reasoning=*/"", /*answer=*/text};
    }
    SplitReply reply = split_at_tags(text, tags);
    if (!tags.answer.empty()) {
        remove_channel_tags(reply, tags);
    }
    return reply;
}

} // namespace kvseq::cli
