// What parsing, building and storing a llama.cpp state have in common. Only state/ includes this.
#pragma once

#include "state/state.h"

namespace kvseq::state {

constexpr uint32_t kSequenceBufferMagic = 0xaf143cd8;

// A cell with one owner is its position, the number of its owners, and that owner's sequence id.
constexpr size_t kCellBytes = 12;

// llama.cpp's LLAMA_MAX_SEQ, which bounds both a cache's streams and a cell's owners.
constexpr uint32_t kMaxSequences = 256;
// The format's limit on a state's tokens.
constexpr uint32_t kMaxTokens = 1 << 24;

// The bytes of a cell with one owner, with its extras.
size_t bytes_per_cell(const Layout &layout);

// Whether V, if it is transposed, has elements of a size that suits its rows and its type.
bool has_valid_v_elements(const Layout &layout);

// Gives a view of tensors that are laid out as `layout` says, and start at `data`.
Kv make_kv(const Layout &layout, std::vector<uint8_t *> data);

} // namespace kvseq::state
