// Copies between rows in position order and llama.cpp's cells, which may be in any order and may be transposed.
#include "state/kv.h"

#include <algorithm>
#include <cstring>

namespace kvseq::state {
namespace {

// A transposed V of 16-bit elements is copied in square blocks, whose rows are one 128-bit vector each.
constexpr size_t kBlockSize = 8;
using BlockRow = uint16_t __attribute__((vector_size(kBlockSize * sizeof(uint16_t))));

// These alternate the elements of the first halves of `a` and `b`, and of their second halves.
#ifdef __clang__
BlockRow interleave_first(BlockRow a, BlockRow b) { return __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
BlockRow interleave_second(BlockRow a, BlockRow b) { return __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }
#else // GCC has clang's builtin only from version 12.
BlockRow interleave_first(BlockRow a, BlockRow b) {
    return __builtin_shuffle(a, b, BlockRow{0, 8, 1, 9, 2, 10, 3, 11});
}
BlockRow interleave_second(BlockRow a, BlockRow b) {
    return __builtin_shuffle(a, b, BlockRow{4, 12, 5, 13, 6, 14, 7, 15});
}
#endif

// Interleaving rows i and i + 4 rotates the six bits of each element's (row, column) by one. So three rounds of that
// exchange row and column. The strides are in bytes.
void transpose_block(const uint8_t *from, size_t from_stride, uint8_t *to, size_t to_stride) {
    BlockRow rows[kBlockSize];
    for (size_t i = 0; i < kBlockSize; ++i) {
        rows[i] = load<BlockRow>(from + i * from_stride);
    }
    for (int round = 0; round < 3; ++round) {
        BlockRow interleaved[kBlockSize];
        for (size_t i = 0; i < kBlockSize / 2; ++i) {
            interleaved[2 * i] = interleave_first(rows[i], rows[i + kBlockSize / 2]);
            interleaved[2 * i + 1] = interleave_second(rows[i], rows[i + kBlockSize / 2]);
        }
        std::copy_n(interleaved, kBlockSize, rows);
    }
    for (size_t i = 0; i < kBlockSize; ++i) {
        put(to + i * to_stride, rows[i]);
    }
}

// Reading and writing visit the same bytes, so the loops below take one of these two directions as a parameter.
struct FromState {
    using RowByte = uint8_t;
    static void copy(const uint8_t *in_state, uint8_t *in_rows, size_t size) { std::memcpy(in_rows, in_state, size); }
    static void transpose(const uint8_t *in_state, size_t state_stride, uint8_t *in_rows, size_t row_stride) {
        transpose_block(in_state, state_stride, in_rows, row_stride);
    }
};

struct ToState {
    using RowByte = const uint8_t;
    static void copy(uint8_t *in_state, const uint8_t *in_rows, size_t size) { std::memcpy(in_state, in_rows, size); }
    static void transpose(uint8_t *in_state, size_t state_stride, const uint8_t *in_rows, size_t row_stride) {
        transpose_block(in_rows, row_stride, in_state, state_stride);
    }
};

// A chunk's part of one channel is too short for the CPU to learn to fetch it ahead.
void prefetch(const uint8_t *bytes, size_t size) {
    constexpr size_t kCacheLineBytes = 64;
    for (size_t offset = 0; offset < size; offset += kCacheLineBytes) {
        __builtin_prefetch(bytes + offset);
    }
}

// `index` counts positions from kv.begin.
size_t cell_of(const Kv &kv, size_t index) { return kv.cells.empty() ? index : kv.cells[index]; }

template <class Direction>
void transfer_rows(const Kv &kv, Columns columns, size_t first_index, size_t count, typename Direction::RowByte *rows,
                   size_t stride) {
    uint8_t *tensor = kv.data[columns.tensor];
    const size_t row_bytes = kv.shape.tensors[columns.tensor].row_bytes;
    for (size_t row = 0; row < count; ++row) {
        uint8_t *in_state = tensor + cell_of(kv, first_index + row) * row_bytes + columns.offset;
        Direction::copy(in_state, rows + row * stride, columns.size);
    }
}

template <class Direction>
void transfer_transposed(const Kv &kv, Columns columns, size_t first_index, size_t count,
                         typename Direction::RowByte *rows, size_t stride) {
    const size_t element_bytes = kv.v_element_bytes;
    const size_t n_channels = columns.size / element_bytes;
    const size_t channel_bytes = kv.n_tokens * element_bytes;
    uint8_t *channels = kv.data[columns.tensor] + columns.offset / element_bytes * channel_bytes;

    const bool can_use_blocks = element_bytes == sizeof(uint16_t) && kv.cells.empty() && n_channels % kBlockSize == 0;
    const size_t n_rows_in_blocks = can_use_blocks ? count / kBlockSize * kBlockSize : 0;
    for (size_t channel = 0; channel < n_channels; channel += kBlockSize) {
        for (size_t next = channel + kBlockSize; next < std::min(channel + 2 * kBlockSize, n_channels); ++next) {
            prefetch(channels + next * channel_bytes + first_index * sizeof(uint16_t),
                     n_rows_in_blocks * sizeof(uint16_t));
        }
        for (size_t row = 0; row < n_rows_in_blocks; row += kBlockSize) {
            uint8_t *in_state = channels + channel * channel_bytes + (first_index + row) * sizeof(uint16_t);
            Direction::transpose(in_state, channel_bytes, rows + row * stride + channel * sizeof(uint16_t), stride);
        }
    }

    for (size_t channel = 0; channel < n_channels; ++channel) {
        for (size_t row = n_rows_in_blocks; row < count; ++row) {
            uint8_t *in_state = channels + channel * channel_bytes + cell_of(kv, first_index + row) * element_bytes;
            Direction::copy(in_state, rows + row * stride + channel * element_bytes, element_bytes);
        }
    }
}

template <class Direction>
void transfer(const Kv &kv, Columns columns, size_t first, size_t count, typename Direction::RowByte *rows,
              size_t stride) {
    if (columns.size == 0) {
        return;
    }
    const bool is_v = columns.tensor >= kv.shape.n_layers();
    if (is_v && kv.v_element_bytes != 0) {
        transfer_transposed<Direction>(kv, columns, first - kv.begin, count, rows, stride);
    } else {
        transfer_rows<Direction>(kv, columns, first - kv.begin, count, rows, stride);
    }
}

} // namespace

uint8_t *Kv::contiguous_rows(size_t tensor, size_t first) const {
    const bool is_transposed = tensor >= shape.n_layers() && v_element_bytes != 0;
    if (is_transposed || !cells.empty() || !data[tensor]) {
        return nullptr;
    }
    return data[tensor] + (first - begin) * shape.tensors[tensor].row_bytes;
}

void Kv::read(Columns columns, size_t first, size_t count, void *rows, size_t stride) const {
    transfer<FromState>(*this, columns, first, count, static_cast<uint8_t *>(rows), stride);
}

void Kv::write(Columns columns, size_t first, size_t count, const void *rows, size_t stride) const {
    transfer<ToState>(*this, columns, first, count, static_cast<const uint8_t *>(rows), stride);
}

void Kv::copy_from(const Kv &other, size_t first, size_t last) const {
    // If the two states are laid out differently, the rows go through a buffer, which is small enough to stay
    // cached.
    constexpr size_t kBufferRows = 64;
    Bytes buffer;
    for (size_t tensor = 0; tensor < shape.tensors.size(); ++tensor) {
        const size_t row_bytes = shape.tensors[tensor].row_bytes;
        const uint8_t *from = other.contiguous_rows(tensor, first);
        uint8_t *to = contiguous_rows(tensor, first);
        if (from && to) {
            std::memcpy(to, from, (last - first) * row_bytes);
            continue;
        }
        buffer.resize(kBufferRows * row_bytes);
        for (size_t position = first; position < last; position += kBufferRows) {
            const size_t count = std::min(kBufferRows, last - position);
            other.read(all_of(tensor), position, count, buffer.data(), row_bytes);
            write(all_of(tensor), position, count, buffer.data(), row_bytes);
        }
    }
}

} // namespace kvseq::state
