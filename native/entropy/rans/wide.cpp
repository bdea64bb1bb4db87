#include "entropy/rans/wide.h"

namespace kvseq::rans {
namespace {

constexpr int kBits = 31;
constexpr uint64_t kLowest = uint64_t{1} << kBits;

// A boundary between slots, among 2^31 of them.
uint64_t scaled(uint64_t slot, uint32_t total) { return (slot << kBits) / total; }

} // namespace

Bytes encode_wide(const std::vector<Share> &symbols) {
    std::vector<uint32_t> words;
    uint64_t state = kLowest;
    for (auto symbol = symbols.rbegin(); symbol != symbols.rend(); ++symbol) {
        const uint64_t start = scaled(symbol->start, symbol->total);
        const uint64_t count = scaled(symbol->start + symbol->count, symbol->total) - start;
        if (state >> 32 >= count) {
            words.push_back(static_cast<uint32_t>(state));
            state >>= 32;
        }
        state = (state / count << kBits) + state % count + start;
    }
    Writer out;
    out.raw({&state, std::max<size_t>(count_of(bit_width(state), 8), 5)}); // the stream's length tells how many
    out.raw(std::vector<uint32_t>(words.rbegin(), words.rend()));
    return std::move(out.bytes);
}

WideDecoder::WideDecoder(View stream) : in_(stream) {
    const View state = in_.take(5 + (stream.size + 3) % 4);
    std::memcpy(&state_, state.data, state.size);
}

uint32_t WideDecoder::peek(uint32_t total) const {
    return static_cast<uint32_t>(((state_ % kLowest + 1) * total - 1) >> kBits);
}

void WideDecoder::take(Share symbol) {
    const uint64_t start = scaled(symbol.start, symbol.total);
    state_ = (scaled(symbol.start + symbol.count, symbol.total) - start) * (state_ >> kBits) + state_ % kLowest - start;
    if (state_ < kLowest) {
        state_ = state_ << 32 | in_.get<uint32_t>();
    }
}

void WideDecoder::finish() const {
    require_sound(state_ == kLowest && in_.left() == 0, "a rANS stream ends in the wrong state");
}

} // namespace kvseq::rans
