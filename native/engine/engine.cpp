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

const Positions &Engine::positions(SeqId sequence) const {
    static const Positions kOfText;
    const auto found = positions_.find(sequence);
    return found == positions_.end() ? kOfText : found->second;
}

Buffer<uint8_t> Engine::numbered_as_text(SeqId sequence, Buffer<uint8_t> state) const {
    if (format().attention) {
        positions(sequence).number_as_text(state, *format().attention);
    }
    return state;
}

View Engine::whole_state_for_host(SeqId sequence, const StatePart &part) const {
    if (!part.has_attention()) {
        return part.checkpoint.view();
    }
    positions(sequence).number_for_host(part.attention.bytes, *format().attention, /*first=*/0);
    return part.attention.bytes.view();
}

} // namespace kvseq
