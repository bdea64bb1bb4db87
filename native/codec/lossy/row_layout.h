// How the positions of a chain of chunks are numbered as rows, and grouped for the work on them.
//
// Frozen: tiles are part of the stored format.
#pragma once

#include "codec/common/chunk.h"

#include <vector>

namespace kvseq::codec::lossy {

// Up to kTileTokens rows of one chunk, which share a tile mean.
struct Tile {
    size_t chunk = 0;
    size_t index = 0; // among its chunk's tiles
    size_t first_row = 0;
    size_t n_rows = 0;
};

// Consecutive tiles whose matrix products are done together. How tiles are batched changes no result.
struct Batch {
    size_t first_row = 0;
    size_t n_rows = 0;
    std::vector<Tile> tiles;

    // Where one of its tiles starts, in a buffer that holds the batch alone.
    size_t offset_of(const Tile &tile) const { return tile.first_row - first_row; }
};

// Row 0 is the first position of the first chunk.
//
// The leading chunks may be *context*: later rows are predicted from them along the sequence, but their own values are
// not wanted, so they take no matrix products. The other chunks are the *output*, which is being encoded or decoded.
struct RowLayout {
    // `consecutive` must not be empty.
    RowLayout(std::vector<ChunkRange> consecutive, size_t n_context);

    size_t first_row(size_t chunk) const { return chunks[chunk].begin - first_position; }
    size_t position_of(size_t row) const { return first_position + row; }
    size_t n_output_rows() const { return n_rows - n_context_rows; }

    // Groups the output's tiles into batches of at most `max_rows` rows.
    std::vector<Batch> batches(size_t max_rows) const;

    std::vector<ChunkRange> chunks;
    size_t n_context_chunks = 0;
    size_t first_position = 0;
    size_t n_rows = 0;
    size_t n_context_rows = 0;
    std::vector<Tile> tiles; // of the output
};

} // namespace kvseq::codec::lossy
