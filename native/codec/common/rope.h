// Applies and undoes RoPE. K is cached after RoPE has rotated it by its position, and is far easier to predict once it
// is rotated back.
#pragma once

#include "base/rows.h"
#include "base/threads.h"
#include "codec/common/geometry.h"
#include "codec/common/values.h"

#include <vector>

namespace kvseq::codec {

// Decoders use this class, so the stored format fixes its arithmetic.
class Rope {
  public:
    // Tabulates the rotations of positions [first, first + count). Each angle is computed afresh in double precision,
    // so nothing drifts with length.
    Rope(const std::vector<float> &frequencies, size_t first, size_t count, Pool &pool);

    // `rows` holds the slice's vectors for positions [first, first + count). Only their K heads change.
    void undo(const Slice &slice, size_t first, size_t count, Rows<float> rows) const;
    void apply(const Slice &slice, size_t first, size_t count, Rows<float> rows) const;

  private:
    // Rotates the K heads of a row. `direction` is 1 to apply RoPE, and -1 to undo it.
    void rotate(const Heads &heads, size_t position, float *row, float direction) const;

    size_t first_;
    size_t n_pairs_;
    std::vector<float> table_; // for each position, the cosines of all pairs and then their sines
};

// Sets each layer's pairing from the K of positions [first, last). It picks the pairing under which K has the largest
// mean, since the wrong one leaves the mean spinning. That covers layers without RoPE, and needs no list of
// architectures.
void detect_pairing(Geometry &geometry, const state::Kv &kv, size_t first, size_t last, Pool &pool);

// Copies `count` positions to other positions, with K rotated as if the tokens had been there.
// The geometry must fit both states.
void move_positions(const Geometry &geometry, const state::Kv &from, size_t from_first, const state::Kv &to,
                    size_t to_first, size_t count, Pool &pool);

} // namespace kvseq::codec
