#include "codec/lossy/sequence.h"

#include "base/cpu.h"
#include "kernels/gemm.h"

#include <algorithm>
#include <unordered_map>

namespace kvseq::codec::lossy {
namespace {

// Each set of coefficients adds up to 64, so that a channel's mean carries through. In the first layer, K and V depend
// on the token alone, so a match is all there is to know.
constexpr TapTable kFirstLayerTaps{{{0, 64, 0, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}}};
constexpr TapTable kLaterLayerTaps{{{18, 46, 0, 0}, {12, 10, 10, 32}, {8, 4, 28, 24}, {6, 0, 42, 16}, {4, 0, 50, 10}}};

constexpr size_t kMaxMatchLength = 8;
constexpr size_t kBestMatchKind = kMatchKinds - 1;
// The running mean is a true mean up to this many rows, and an exponential one of that length after them.
constexpr size_t kRunningMeanRows = 32;
// How far each occurrence of a token moves that token's mean.
constexpr float kTokenMeanRate = 0.25F;
constexpr uint32_t kNoRow = UINT32_MAX;

// How many tokens are equal, going back from two rows that hold the same one.
size_t match_length(const int32_t *tokens, size_t row, size_t earlier_row) {
    size_t length = 1;
    while (length < kMaxMatchLength && length <= earlier_row && tokens[earlier_row - length] == tokens[row - length]) {
        ++length;
    }
    return length;
}

// Searches the earlier occurrences of a row's token, latest first, as LZ77 searches a hash chain.
TokenMatch find_match(const int32_t *tokens, size_t row, const std::vector<uint32_t> &previous_occurrence) {
    TokenMatch best;
    uint32_t candidate = previous_occurrence[row];
    while (candidate != kNoRow && best.kind < kBestMatchKind) {
        const auto kind = static_cast<uint8_t>(bit_width(match_length(tokens, row, candidate)));
        if (kind > best.kind) {
            best.kind = kind;
            best.row = candidate;
        }
        candidate = previous_occurrence[candidate];
    }
    return best;
}

} // namespace

const TapTable &uncalibrated_taps(size_t layer) { return layer == 0 ? kFirstLayerTaps : kLaterLayerTaps; }

TokenMatches::TokenMatches(const Tokens &tokens, size_t begin, size_t end) : rows(end - begin) {
    if (begin < kSinkTokens) {
        n_sinks = std::min(end, kSinkTokens) - begin;
    }
    if (tokens.size() < end) {
        return;
    }
    const int32_t *row_tokens = tokens.data() + begin;
    std::unordered_map<int32_t, uint32_t> latest_occurrence;
    std::vector<uint32_t> previous_occurrence(rows.size(), kNoRow);
    for (uint32_t row = n_sinks; row < rows.size(); ++row) {
        const auto [latest, is_new_token] = latest_occurrence.try_emplace(row_tokens[row], row);
        if (is_new_token) {
            rows[row].token_index = n_token_indices;
            ++n_token_indices;
            continue;
        }
        previous_occurrence[row] = latest->second;
        latest->second = row;
        rows[row] = find_match(row_tokens, row, previous_occurrence);
        rows[row].token_index = rows[previous_occurrence[row]].token_index;
    }
}

SequencePredictor::SequencePredictor(const TokenMatches &matches, Rows<uint16_t> history, Rows<float> token_means,
                                     size_t width)
    : matches_(matches), history_(history), token_means_(token_means), width_(width), previous_row_(width),
      running_mean_(width), matched_row_(width), zeros_(width) {}

std::array<const float *, kTaps> SequencePredictor::inputs(size_t row) {
    const TokenMatch match = matches_.rows[row];
    if (match.kind == 0) {
        return {previous_row_.data(), running_mean_.data(), zeros_.data(), zeros_.data()};
    }
    kernels::f16_to_f32(history_[match.row], matched_row_.data(), width_);
    return {previous_row_.data(), running_mean_.data(), matched_row_.data(), token_means_[match.token_index]};
}

void SequencePredictor::predict(size_t row, Rows<const float> taps, float *out) {
    const std::array<const float *, kTaps> in = inputs(row);
    const Rows<const float> tap = taps.at(matches_.rows[row].kind * kTaps);
    vectorized([in, tap, out, width = width_] {
        float *__restrict to = out;
        for (size_t c = 0; c < width; ++c) {
            to[c] = (tap[0][c] * in[0][c] + tap[1][c] * in[1][c]) + (tap[2][c] * in[2][c] + tap[3][c] * in[3][c]);
        }
    });
}

void SequencePredictor::push(size_t row, const float *values) {
    kernels::f32_to_f16(values, history_[row], width_);
    if (row < matches_.n_sinks) {
        return;
    }
    // Later rows are predicted from the rounded values, which are all that the history keeps.
    kernels::f16_to_f32(history_[row], previous_row_.data(), width_);

    const TokenMatch match = matches_.rows[row];
    const bool is_new_token = match.kind == 0;
    const size_t n_rows_seen = row - matches_.n_sinks + 1;
    const float rate = 1 / static_cast<float>(std::min(n_rows_seen, kRunningMeanRows));
    const float *rounded = previous_row_.data();
    float *running_mean = running_mean_.data();
    float *token_mean = token_means_[match.token_index];
    vectorized([=, width = width_] {
        for (size_t c = 0; c < width; ++c) {
            running_mean[c] += (rounded[c] - running_mean[c]) * rate;
        }
        if (is_new_token) {
            std::copy_n(rounded, width, token_mean);
            return;
        }
        for (size_t c = 0; c < width; ++c) {
            token_mean[c] += (rounded[c] - token_mean[c]) * kTokenMeanRate;
        }
    });
}

} // namespace kvseq::codec::lossy
