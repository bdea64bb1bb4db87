#include "state/cells.h"

#include "state/llama_format.h"

namespace kvseq::state {
namespace {

// A saved cell is its position, the number of its owners, x, y, perhaps its token, and its owner.
constexpr size_t kOwnersOffset = 4;
constexpr size_t kXOffset = 8;
constexpr size_t kYOffset = 12;
constexpr size_t kTokenOffset = 16;

// Leaves `in` at the cells of the one stream that has any, and returns their number.
uint32_t skip_to_cells(Reader &in, Dialect dialect) {
    in.take(kBufferHeadBytes);
    uint32_t n_streams = has_stream_count(dialect) ? in.get<uint32_t>() : 1;
    uint32_t n_cells = 0;
    for (; n_streams > 0 && n_cells == 0; --n_streams) {
        n_cells = in.get<uint32_t>();
    }
    return n_cells;
}

} // namespace

void change_cells(const Buffer<uint8_t> &state, const Layout &known,
                  const std::function<void(std::vector<Cell> &)> &change) {
    Reader in(state.view());
    const uint32_t n_cells = skip_to_cells(in, known.dialect);
    const size_t stride = bytes_per_cell(known);
    uint8_t *const first = state.data() + in.offset();
    in.take(n_cells, stride);

    std::vector<Cell> cells;
    for (const uint8_t *saved = first; cells.size() < n_cells; saved += stride) {
        require_valid(load<uint32_t>(saved + kOwnersOffset) == 1, "a cell has several owners");
        cells.push_back({load<int32_t>(saved), load<int32_t>(saved + kXOffset), load<int32_t>(saved + kYOffset),
                         known.has_cell_tokens() ? load<int32_t>(saved + kTokenOffset) : kNoCellToken});
    }
    change(cells);
    for (size_t i = 0; i < n_cells; ++i) {
        uint8_t *saved = first + i * stride;
        put(saved, cells[i].position);
        put(saved + kXOffset, cells[i].x);
        put(saved + kYOffset, cells[i].y);
        if (known.has_cell_tokens()) {
            put(saved + kTokenOffset, cells[i].token);
        }
    }
}

} // namespace kvseq::state
