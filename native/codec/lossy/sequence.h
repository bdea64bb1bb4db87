// Prediction along the sequence: each axis of a row is predicted from earlier reconstructions of the same axis.
//
// Frozen: this is part of the stored format.
#pragma once

#include "base/bytes.h"
#include "base/rows.h"
#include "codec/common/profile.h"

#include <array>
#include <vector>

namespace kvseq::codec::lossy {

// The predictor's coefficients, in units of kTapUnit, if all axes have the same ones.
using TapTable = std::array<std::array<int8_t, kTaps>, kMatchKinds>;

// The coefficients that a layer has without a profile.
const TapTable &uncalibrated_taps(size_t layer);

// What the tokens alone say about one row.
struct TokenMatch {
    // 0 if the row's token has not occurred before. Otherwise 1, 2, 3 or 4, if the last 1, 2, 4 or 8 tokens have.
    uint8_t kind = 0;
    // The latest earlier row with a match of that kind, unless the kind is 0.
    uint32_t row = 0;
    // Numbers the distinct tokens from 1. It is 0 for the sinks, and for all rows if the tokens are not known.
    uint32_t token_index = 0;
};

// The matches of positions [begin, end), of which `begin` is row 0.
struct TokenMatches {
    // If `tokens` does not reach `end`, nothing matches.
    TokenMatches(const Tokens &tokens, size_t begin, size_t end);

    std::vector<TokenMatch> rows;
    size_t n_sinks = 0;         // leading rows that lie before position kSinkTokens
    size_t n_token_indices = 1; // one more than the largest token index
};

// Predicts `width` columns, one row after another. Predictors of different columns can run in parallel.
class SequencePredictor {
  public:
    // `history` receives the reconstructions, as f16. `token_means` is scratch, with a row for each token index.
    SequencePredictor(const TokenMatches &matches, Rows<uint16_t> history, Rows<float> token_means, size_t width);

    // The filter's inputs for a row, in the order that kTaps describes. They are valid until the next call.
    std::array<const float *, kTaps> inputs(size_t row);
    // `taps` has kTaps rows of coefficients for each kind of match.
    void predict(size_t row, Rows<const float> taps, float *out);
    // Rounds a row's reconstruction into the history, and updates the running means. Rows must come in order.
    void push(size_t row, const float *values);

  private:
    const TokenMatches &matches_;
    Rows<uint16_t> history_;
    Rows<float> token_means_;
    size_t width_;
    std::vector<float> previous_row_;
    std::vector<float> running_mean_;
    std::vector<float> matched_row_;
    std::vector<float> zeros_;
};

} // namespace kvseq::codec::lossy
