// A lossless section of a chunk: one tensor's rows, in whatever type the cache has. A row that recurs is coded once.
#pragma once

#include "codec/common/chunk.h"
#include "state/kv.h"

namespace kvseq::codec {

// Rows in position order, with what must be known of their type to code them.
struct ExactRows {
    size_t row_bytes = 0;
    // Rows of any type but f16 are coded as blocks of this size. It is 0 for f16.
    size_t block_bytes = 0;
    // How many bytes at the start of a block are floats: a quantized block's scales, or all of a single value.
    // docs/format.md calls this the lead.
    size_t float_bytes = 0;
    // The rows' bytes, end to end. The element type aligns them for the f16 coder.
    std::vector<uint16_t> rows;

    // Copies positions [first, first + count) of a tensor.
    static ExactRows from(const state::Kv &kv, size_t tensor, size_t first, size_t count);
    // Decodes a section of `count` rows, at least one. Any bytes are safe to pass; damage may throw KVSEQ_ERR_FORMAT.
    static ExactRows decode(View section, size_t count);
    // Gives the section that holds the first `count` rows.
    Bytes encode(size_t count) const;
};

// A lossless chunk has one section for each tensor, except MLA's empty Vs.
size_t count_exact_sections(const state::Shape &shape);

// Decodes one tensor of a lossless chunk into its place in `out`. Any sections are safe to pass.
void decode_exact_section(const ChunkView &chunk, const std::vector<View> &sections, size_t tensor,
                          const state::Kv &out);

} // namespace kvseq::codec
