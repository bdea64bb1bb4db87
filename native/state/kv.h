// The neutral form of a sequence's attention state: one row per token, in position order, for every K and V tensor.
// It is a view, so codecs read and write llama.cpp's own bytes with no copy between.
#pragma once

#include "base/bytes.h"

namespace kvseq::state {

// The values of ggml_type.
constexpr int32_t kTypeF32 = 0;
constexpr int32_t kTypeF16 = 1;
constexpr int32_t kTypeBf16 = 30;

// The format's limits. They lie far beyond any model, and bound what damaged input can make a reader allocate.
constexpr uint32_t kMaxLayers = 1024;
constexpr uint32_t kMaxRowBytes = 1 << 18;

// One layer's K or V.
struct TensorShape {
    int32_t type = kTypeF16;
    uint32_t row_bytes = 0;

    // The number of values in a row, if the type is f16.
    uint32_t width() const { return row_bytes / sizeof(uint16_t); }
    bool operator==(const TensorShape &other) const { return type == other.type && row_bytes == other.row_bytes; }
};

// What an attention cache holds for each token.
struct Shape {
    // Every layer's K, and then every layer's V. An MLA cache has no values, so its Vs have rows of 0 bytes.
    std::vector<TensorShape> tensors;
    // The block sizes of the Hadamard rotation that llama.cpp applies before it quantizes, or 0 for none.
    uint32_t hadamard_k = 0;
    uint32_t hadamard_v = 0;

    size_t n_layers() const { return tensors.size() / 2; }
    // The bytes of one token's rows in all the tensors.
    uint64_t token_bytes() const;
    bool has_values() const { return tensors.back().row_bytes != 0; }
    // Whether every tensor is floating point, with no Hadamard rotation.
    bool is_unquantized() const;
    bool operator==(const Shape &other) const;
    bool operator!=(const Shape &other) const { return !(*this == other); }

    // The stored form, which docs/format.md fixes. read() throws KVSEQ_ERR_FORMAT.
    void write(Writer &out) const;
    static Shape read(Reader &in);
};

// The same part of each of a tensor's rows. `offset` and `size` are in bytes.
struct Columns {
    size_t tensor = 0;
    size_t offset = 0;
    size_t size = 0;
};

// Reads and writes the cache types other than f16. A higher layer supplies one, since ggml defines them.
class Converter {
  public:
    virtual ~Converter() = default;
    // Gives the bytes that `count` values take, or 0 if that is not a whole number of blocks or the type is unknown.
    virtual size_t bytes_for(int32_t type, size_t count) const = 0;
    virtual void to_floats(int32_t type, const void *from, float *to, size_t count) const = 0;
    virtual void from_floats(int32_t type, const float *from, void *to, size_t count) const = 0;
};

// A view of the positions [begin, end()) in a state's bytes. As with a pointer, a const Kv can still be written
// through.
struct Kv {
    Shape shape;
    uint32_t n_tokens = 0;
    // Where each tensor's bytes start.
    std::vector<uint8_t *> data;
    // Without flash attention llama.cpp stores V transposed, each channel across all cells. This is then the bytes of
    // one element, and otherwise 0.
    uint32_t v_element_bytes = 0;
    // The cell that holds each position, from `begin` on. It is empty if the cells are in position order.
    std::vector<uint32_t> cells;
    const Converter *converter = nullptr;
    uint32_t begin = 0;

    uint32_t end() const { return begin + n_tokens; }

    Columns all_of(size_t tensor) const { return {tensor, 0, shape.tensors[tensor].row_bytes}; }

    // Where a position's row lies in a tensor, if the next positions' rows follow it directly. Otherwise null.
    uint8_t *contiguous_rows(size_t tensor, size_t first) const;

    // These copy positions [first, first + count) to or from `rows`, which lie `stride` bytes apart.
    void read(Columns columns, size_t first, size_t count, void *rows, size_t stride) const;
    void write(Columns columns, size_t first, size_t count, const void *rows, size_t stride) const;
    // Copies positions [first, last) from a state of the same shape.
    void copy_from(const Kv &other, size_t first, size_t last) const;
};

} // namespace kvseq::state
