// Tells a reply's reasoning from its answer, which templates take in separate fields.
#pragma once

#include <string>

namespace kvseq::cli {

// What a model writes around its reasoning, such as <think> and </think>.
struct ReasoningTags {
    std::string start;  // empty if the generation prompt has it already
    std::string end;    // all between the reasoning and the answer; empty if unknown
    std::string answer; // what starts an answer that has no reasoning, in a format with channels
};

struct Reply {
    std::string reasoning, content;
};

Reply split_reasoning(const std::string &text, const ReasoningTags &tags);

} // namespace kvseq::cli
