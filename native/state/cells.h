// The cells of a state's attention cache, for a caller that changes their positions in place.
#pragma once

#include "state/state.h"

namespace kvseq::state {

// llama.cpp's LLAMA_TOKEN_NULL, which the cells of an image or of audio have for a token.
constexpr int32_t kNoCellToken = -1;

struct Cell {
    int32_t position = 0;
    int32_t x = 0;
    int32_t y = 0;
    int32_t token = kNoCellToken; // if the dialect has it
};

// Calls `change` with the cells of a sequence buffer, in the order in which they are saved, and then writes them back.
// `known` is the host's layout, which must have extras. Throws KVSEQ_ERR_FORMAT if the buffer does not fit it.
void change_cells(const Buffer<uint8_t> &state, const Layout &known,
                  const std::function<void(std::vector<Cell> &)> &change);

} // namespace kvseq::state
