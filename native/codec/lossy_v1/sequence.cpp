#include "codec/lossy_v1/sequence.h"

#include "base/cpu.h"

#include <algorithm>
#include <unordered_map>

namespace kvseq::codec {
namespace {

constexpr size_t kLongestMatch = 8;
constexpr size_t kMeanTokens = 32;
constexpr float kTokenMeanRate = 0.25F;
constexpr uint32_t kNone = UINT32_MAX;

} // namespace

Links::Links(const Tokens &tokens, size_t begin, size_t end)
    : rows(end - begin), n_sinks(std::min(end, std::max(begin, kSinkTokens)) - begin) {
    if (tokens.size() < end) {
        return;
    }
    const int32_t *token = tokens.data() + begin;
    std::unordered_map<int32_t, uint32_t> latest;
    std::vector<uint32_t> before(rows.size(), kNone); // the previous row of the same token
    for (uint32_t row = n_sinks; row < rows.size(); ++row) {
        Link &link = rows[row];
        const auto [entry, is_new] = latest.try_emplace(token[row], row);
        if (is_new) {
            link.slot = n_slots++;
            continue;
        }
        before[row] = std::exchange(entry->second, row);
        link.slot = rows[before[row]].slot;
        for (uint32_t other = before[row]; other != kNone && link.kind + 1U < kMatchKinds; other = before[other]) {
            size_t length = 1;
            while (length < kLongestMatch && length <= other && token[other - length] == token[row - length]) {
                ++length;
            }
            if (bit_width(length) > link.kind) {
                link.kind = static_cast<uint8_t>(bit_width(length));
                link.match = other;
            }
        }
    }
}

SequenceWalker::SequenceWalker(const Links &links, Rows<uint16_t> history, Rows<float> slots, size_t width)
    : links_(links), history_(history), slots_(slots), width_(width), previous_(width), mean_(width), match_(width),
      zeros_(width) {}

std::array<const float *, kTaps> SequenceWalker::inputs(size_t row) {
    const Links::Link link = links_.rows[row];
    if (link.kind == 0) {
        return {previous_.data(), mean_.data(), zeros_.data(), zeros_.data()};
    }
    kernels::f16_to_f32(history_[link.match], match_.data(), width_);
    return {previous_.data(), mean_.data(), match_.data(), slots_[link.slot]};
}

void SequenceWalker::predict(size_t row, Rows<const float> taps, float *out) {
    const auto in = inputs(row);
    const Rows<const float> tap = taps.at(links_.rows[row].kind * kTaps);
    vectorized([in, tap, out, width = width_] {
        float *__restrict to = out;
        for (size_t c = 0; c < width; ++c) {
            to[c] = (tap[0][c] * in[0][c] + tap[1][c] * in[1][c]) + (tap[2][c] * in[2][c] + tap[3][c] * in[3][c]);
        }
    });
}

void SequenceWalker::push(size_t row, const float *values) {
    kernels::f32_to_f16(values, history_[row], width_);
    if (row < links_.n_sinks) {
        return;
    }
    kernels::f16_to_f32(history_[row], previous_.data(), width_);
    const Links::Link link = links_.rows[row];
    const float rate = 1 / static_cast<float>(std::min(row - links_.n_sinks + 1, kMeanTokens));
    vectorized([=, value = previous_.data(), mean = mean_.data(), slot = slots_[link.slot], width = width_] {
        for (size_t c = 0; c < width; ++c) {
            mean[c] += (value[c] - mean[c]) * rate;
        }
        if (link.kind == 0) {
            std::copy_n(value, width, slot);
            return;
        }
        for (size_t c = 0; c < width; ++c) {
            slot[c] += (value[c] - slot[c]) * kTokenMeanRate;
        }
    });
}

} // namespace kvseq::codec
