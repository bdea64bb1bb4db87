#include "codec/lossy/row_layout.h"

#include "codec/lossy/section.h"

#include <algorithm>

namespace kvseq::codec::lossy {

RowLayout::RowLayout(std::vector<ChunkRange> consecutive, size_t n_context)
    : chunks(std::move(consecutive)), n_context_chunks(n_context), first_position(chunks.front().begin),
      n_rows(chunks.back().used_end() - first_position) {
    const bool has_output = n_context_chunks < chunks.size();
    n_context_rows = has_output ? first_row(n_context_chunks) : n_rows;

    for (size_t chunk = n_context_chunks; chunk < chunks.size(); ++chunk) {
        const size_t chunk_rows = chunks[chunk].used;
        for (size_t offset = 0; offset < chunk_rows; offset += kTileTokens) {
            Tile tile;
            tile.chunk = chunk;
            tile.index = offset / kTileTokens;
            tile.first_row = first_row(chunk) + offset;
            tile.n_rows = std::min(kTileTokens, chunk_rows - offset);
            tiles.push_back(tile);
        }
    }
}

std::vector<Batch> RowLayout::batches(size_t max_rows) const {
    std::vector<Batch> all;
    for (const Tile &tile : tiles) {
        if (all.empty() || all.back().n_rows + tile.n_rows > max_rows) {
            all.emplace_back();
            all.back().first_row = tile.first_row;
        }
        all.back().n_rows += tile.n_rows;
        all.back().tiles.push_back(tile);
    }
    return all;
}

} // namespace kvseq::codec::lossy
