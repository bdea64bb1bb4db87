// A lossless section: one tensor's rows, in whatever type the cache has.
#pragma once

#include "codec/common/chunk.h"
#include "state/kv.h"

namespace kvseq::codec {

struct ExactRows {
    size_t row_bytes = 0;
    // Rows of any type but f16 are blocks of this size, whose first `lead` bytes are scales, or all of a float.
    size_t block = 0, lead = 0;
    std::vector<uint16_t> rows;

    static ExactRows from(const state::Kv &kv, size_t tensor, size_t first, size_t count);
    // Any bytes are safe to pass.
    static ExactRows decode(View section, size_t count);
    // Of the first `count` rows.
    Bytes encode(size_t count) const;
};

// One for each tensor, except MLA's empty Vs.
size_t count_exact_sections(const state::Shape &shape);

// Decodes one tensor of a lossless chunk into its place in `out`. Any sections are safe to pass.
void decode_exact_section(const ChunkView &chunk, const std::vector<View> &sections, size_t tensor,
                          const state::Kv &out);

} // namespace kvseq::codec
