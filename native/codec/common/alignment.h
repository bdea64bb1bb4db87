// Aligns a prompt's tokens with those of a stored near-duplicate, to find which chunks can be coded as deltas.
//
// Only encoders use this. A decoder reads each chunk's shift from its payload.
#pragma once

#include "base/bytes.h"

#include <optional>
#include <vector>

namespace kvseq::codec {

struct Alignment {
    // For each chunk, what to add to a position to get that of its reference row. A chunk with too few reference
    // rows to be worth a delta has no shift.
    std::vector<std::optional<int32_t>> shifts;
    // How many positions have a reference row, in the chunks that have a shift.
    size_t n_aligned = 0;
    // Positions [base_begin, base_end) of the base must be decoded to get those rows.
    uint32_t base_begin = 0;
    uint32_t base_end = 0;
};

// Aligns positions [begin, end) of `tokens` with `base`. Only a near-duplicate aligns: the search gives up for good
// after two consecutive chunks that have no shift.
Alignment align(const Tokens &tokens, size_t begin, size_t end, const Tokens &base);

} // namespace kvseq::codec
