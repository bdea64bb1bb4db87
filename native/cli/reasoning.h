// Tells a reply's reasoning from its answer, since chat templates take the two in separate fields.
#pragma once

#include <string>

namespace kvseq::cli {

// What a model writes around its reasoning, such as <think> and </think>.
struct ReasoningTags {
    std::string start;  // Empty if the generation prompt already ends with it.
    std::string end;    // Everything between the reasoning and the answer. Empty if the tags are not known.
    std::string answer; // What starts an answer that has no reasoning. Empty unless the format has channels.
};

struct SplitReply {
    std::string reasoning;
    std::string answer;
};

// Splits a reply, and removes the tags. A reply without them is all answer.
SplitReply split_reasoning(const std::string &text, const ReasoningTags &tags);

} // namespace kvseq::cli
