// Prediction along the sequence: each axis of a token from four earlier reconstructions of that axis.
#pragma once

#include "codec/common/profile.h"
#include "kernels/gemm.h"

#include <array>

namespace kvseq::codec {

// What the tokens alone say. Row 0 is position `begin`.
struct Links {
    struct Link {
        uint32_t match = 0; // a row, if `kind` is not 0
        uint32_t slot = 0;  // the same for rows of the same token
        uint8_t kind = 0;
    };
    std::vector<Link> rows;
    size_t n_sinks = 0, n_slots = 1;

    // With too few tokens, nothing matches.
    Links(const Tokens &tokens, size_t begin, size_t end);
};

// Walks `width` columns down the rows. Walkers of different columns can run in parallel.
class SequenceWalker {
  public:
    // `history` holds the reconstructions, as f16. `slots` is scratch, of links.n_slots rows.
    SequenceWalker(const Links &links, Rows<uint16_t> history, Rows<float> slots, size_t width);

    std::array<const float *, kTaps> inputs(size_t row);
    // `taps` has a row for each kind of match and input.
    void predict(size_t row, Rows<const float> taps, float *out);
    // Rounds a reconstruction into the history, and learns from it.
    void push(size_t row, const float *values);

  private:
    const Links &links_;
    Rows<uint16_t> history_;
    Rows<float> slots_;
    size_t width_;
    std::vector<float> previous_, mean_, match_, zeros_;
};

} // namespace kvseq::codec
