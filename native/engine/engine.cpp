#include "engine/engine.h"

#include "codec/common/chunk.h"

namespace kvseq {

WritePlan WritePlan::whole_sequence(const StateFormat &format, size_t n_tokens) {
    WritePlan plan;
    if (format.attention) {
        plan.attention.push_back({0, n_tokens});
        plan.joins_checkpoint = true;
    }
    return plan;
}

WritePlan WritePlan::by_segment(Range missing) {
    WritePlan plan;
    size_t first = missing.first;
    while (first < missing.last) {
        const size_t last = std::min(missing.last, round_up(first + 1, codec::kSegmentTokens));
        plan.attention.push_back({first, last});
        first = last;
    }
    return plan;
}

} // namespace kvseq
