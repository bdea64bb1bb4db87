// K is cached after RoPE has turned it by its position. Turned back, it is far easier to predict.
#pragma once

#include "base/threads.h"
#include "codec/values.h"

namespace kvseq::codec {

class Rope {
  public:
    // For positions [first, first + count). Each angle is computed afresh in double precision, so
    // nothing drifts with length.
    Rope(const std::vector<float> &frequencies, size_t first, size_t count, Pool &pool);

    // `head` is one head's channels.
    void undo(Pairing pairing, size_t position, float *head) const { turn(pairing, position, head, 1, 0, -1); }
    // These take rows of a slice, and turn its K heads.
    void undo(Pairing pairing, const Slice &slice, size_t first, size_t count, Rows<float> rows) const;
    void apply(Pairing pairing, const Slice &slice, size_t first, size_t count, Rows<float> rows) const;

  private:
    void turn(Pairing pairing, size_t position, float *heads, size_t n_heads, size_t head_size, float sign) const;

    size_t first_, n_pairs_;
    std::vector<float> table_; // per position: cosines, then sines
};

// Finds each layer's pairing from positions [first, last): the one under which K has the largest mean.
// That covers layers without RoPE, and needs no list of architectures.
void detect_pairing(Geometry &geometry, const state::Kv &kv, size_t first, size_t last, Pool &pool);

} // namespace kvseq::codec
