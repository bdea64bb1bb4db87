// K is cached after RoPE has turned it by its position. Turned back, it is far easier to predict.
#pragma once

#include "base/threads.h"
#include "codec/common/values.h"

namespace kvseq::codec {

class Rope {
  public:
    // For positions [first, first + count). Each angle is computed afresh in double precision, so
    // nothing drifts with length.
    Rope(const std::vector<float> &frequencies, size_t first, size_t count, Pool &pool);

    // `head` is one head's channels.
    void undo(const Heads &heads, size_t position, float *head) const { turn(heads, 1, position, head, -1); }
    // These take rows of a slice, and turn its K heads.
    void undo(const Slice &slice, size_t first, size_t count, Rows<float> rows) const;
    void apply(const Slice &slice, size_t first, size_t count, Rows<float> rows) const;

  private:
    void turn(const Heads &heads, size_t n_heads, size_t position, float *row, float sign) const;

    size_t first_, n_pairs_;
    std::vector<float> table_; // per position: cosines, then sines
};

// Finds each layer's pairing from positions [first, last): the one under which K has the largest mean.
// That covers layers without RoPE, and needs no list of architectures.
void detect_pairing(Geometry &geometry, const state::Kv &kv, size_t first, size_t last, Pool &pool);

// Copies `count` positions to others, as if their tokens had been there. The geometry must fit both states.
void move_positions(const Geometry &geometry, const state::Kv &from, size_t from_first, const state::Kv &to,
                    size_t to_first, size_t count, Pool &pool);

} // namespace kvseq::codec
