#include "entropy/rans/wide.h"

#include <algorithm>
#include <cstring>

namespace kvseq::rans {
namespace {

// Every distribution is rescaled to 2^31 slots. The state lies in [2^31, 2^63), and is renormalized by 32-bit words.
constexpr int kScaleBits = 31;
constexpr uint64_t kScaledSlots = uint64_t{1} << kScaleBits;
constexpr uint64_t kMinWideState = kScaledSlots;
constexpr int kWideWordBits = 32;

// The stream starts with the state, in 5 to 8 bytes. Whole words follow, so the stream's length modulo 4 says how many.
constexpr size_t kMinStateBytes = 5;

size_t count_state_bytes(size_t stream_bytes) { return kMinStateBytes + (stream_bytes + 3) % sizeof(uint32_t); }

struct ScaledShare {
    uint64_t start;
    uint64_t count;
};

// Both ends round down, so neighbouring symbols neither overlap nor leave a gap.
ScaledShare rescale(SlotRange symbol) {
    const uint64_t start = (uint64_t{symbol.start} << kScaleBits) / symbol.total;
    const uint64_t end = (uint64_t{symbol.start + symbol.count} << kScaleBits) / symbol.total;
    return {start, end - start};
}

} // namespace

Bytes encode_wide(const std::vector<SlotRange> &symbols) {
    std::vector<uint32_t> words;
    uint64_t state = kMinWideState;
    for (auto symbol = symbols.rbegin(); symbol != symbols.rend(); ++symbol) {
        const auto [start, count] = rescale(*symbol);
        if ((state >> kWideWordBits) >= count) {
            words.push_back(static_cast<uint32_t>(state));
            state >>= kWideWordBits;
        }
        state = ((state / count) << kScaleBits) + state % count + start;
    }
    std::reverse(words.begin(), words.end());

    Writer out;
    out.raw({&state, std::max(ceil_div(bit_width(state), 8), kMinStateBytes)});
    out.raw(words);
    return std::move(out.bytes);
}

WideDecoder::WideDecoder(View stream) : in_(stream) {
    const View state = in_.take(count_state_bytes(stream.size));
    std::memcpy(&state_, state.data, state.size);
}

uint32_t WideDecoder::peek(uint32_t total) const {
    // This inverts rescale(): it is the last slot whose scaled start is no greater than `scaled_slot`.
    const uint64_t scaled_slot = state_ % kScaledSlots;
    return static_cast<uint32_t>(((scaled_slot + 1) * total - 1) >> kScaleBits);
}

void WideDecoder::take(SlotRange symbol) {
    const auto [start, count] = rescale(symbol);
    state_ = count * (state_ >> kScaleBits) + state_ % kScaledSlots - start;
    if (state_ < kMinWideState) {
        state_ = (state_ << kWideWordBits) | in_.get<uint32_t>();
    }
}

void WideDecoder::finish() const {
    require_valid(state_ == kMinWideState && in_.left() == 0, "a rANS stream ends in the wrong state");
}

} // namespace kvseq::rans
