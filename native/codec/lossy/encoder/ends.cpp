#include "codec/lossy/encoder/ends.h"

#include "codec/lossy/encoder/importance.h"

#include <algorithm>

namespace kvseq::codec::lossy {
namespace {

// A row gets this much of the recency that calibration measured, since a step that is finer for the sake of a few
// heads spends bits on all.
constexpr float kRecencyShare = 0.5F;
// Prompts that share a message also share the few tokens with which a template starts the next.
constexpr uint32_t kTokensPastEnd = 4;
// Steps grow gradually with the distance from an end. So a prompt evaluates one token for every so many by which it
// falls short of that end.
constexpr uint32_t kShortfallPerToken = 4;

} // namespace

// Older tokens serve every end that follows, and the last ones serve one. So an end counts by the share of its prefix
// that is new since the end before.
float recency_at(const std::vector<uint32_t> &ends, uint32_t position) {
    float sum = 0;
    for (size_t i = 1; i < ends.size(); ++i) {
        if (position < ends[i] + kTokensPastEnd) {
            const float new_share = static_cast<float>(ends[i] - ends[i - 1]) / static_cast<float>(ends[i]);
            sum += new_share * recency(ends[i] - 1 - std::min(position, ends[i] - 1));
        }
    }
    return kRecencyShare * sum;
}

std::vector<uint32_t> ends_near(const std::vector<uint32_t> &ends, const ChunkRange &chunk) {
    // A prompt that ends later than this takes none of its last tokens from the chunk.
    const uint32_t longest_prompt = chunk.used_end() + kMaxTokensToEvaluate;
    const uint32_t last_that_matters = longest_prompt + kShortfallPerToken * kMaxTokensToEvaluate;
    std::vector<uint32_t> near;
    for (size_t i = 1; i < ends.size(); ++i) {
        if (ends[i] + kTokensPastEnd > chunk.begin && ends[i] <= last_that_matters) {
            near.push_back(ends[i]);
        }
    }
    return near;
}

uint32_t count_tokens_to_evaluate(const Payload &chunk, uint32_t used_end, uint32_t n_prompt) {
    if (chunk.method != Method::calibrated) {
        return 0; // The other methods spend their bits evenly enough.
    }
    for (const uint32_t end : chunk.ends) {
        if (end + kTokensPastEnd >= used_end) {
            const uint32_t shortfall = end - std::min(end, n_prompt);
            return std::min(shortfall / kShortfallPerToken, kMaxTokensToEvaluate);
        }
    }
    return kMaxTokensToEvaluate;
}

} // namespace kvseq::codec::lossy
