// The neutral form of a sequence's attention state: one row per token, in position order, for every
// K and V tensor. It is a view, so codecs read and write llama.cpp's own bytes with no copy between.
#pragma once

#include "base/bytes.h"

namespace kvseq::state {

constexpr int32_t kTypeF32 = 0, kTypeF16 = 1, kTypeBf16 = 30; // ggml's numbers
constexpr uint32_t kMostLayers = 1024, kMostRowBytes = 1 << 18;

struct TensorShape {
    int32_t type = kTypeF16;
    uint32_t row_bytes = 0;

    uint32_t width() const { return row_bytes / 2; } // for f16
    bool operator==(const TensorShape &other) const { return type == other.type && row_bytes == other.row_bytes; }
};

struct Shape {
    std::vector<TensorShape> tensors; // every layer's K, then every layer's V; MLA's Vs are empty
    uint32_t hadamard_k = 0, hadamard_v = 0;

    size_t n_layers() const { return tensors.size() / 2; }
    uint64_t token_bytes() const;
    bool has_values() const { return tensors.back().row_bytes != 0; }
    // Floating point throughout, with no Hadamard rotation.
    bool is_unquantized() const;
    bool operator==(const Shape &other) const;
    bool operator!=(const Shape &other) const { return !(*this == other); }

    void write(Writer &out) const;
    static Shape read(Reader &in);
};

// Part of each row, in bytes.
struct Columns {
    size_t tensor = 0;
    size_t offset = 0;
    size_t size = 0;
};

// Reads and writes the cache types other than f16. The host supplies one, since ggml defines them.
class Converter {
  public:
    virtual ~Converter() = default;
    // The bytes that `count` values take; 0 if that is not a whole number of blocks, or the type is unknown.
    virtual size_t bytes_for(int32_t type, size_t count) const = 0;
    virtual void to_floats(int32_t type, const void *from, float *to, size_t count) const = 0;
    virtual void from_floats(int32_t type, const float *from, void *to, size_t count) const = 0;
};

struct Kv {
    Shape shape;
    uint32_t n_tokens = 0;
    std::vector<uint8_t *> data; // per tensor
    uint32_t v_element = 0;      // if not 0, V is transposed, and its elements have this many bytes
    std::vector<uint32_t> cells; // the row that holds each position; empty if they are in order
    const Converter *converter = nullptr;
    uint32_t begin = 0; // the first position that it holds

    uint32_t end() const { return begin + n_tokens; }

    Columns all_of(size_t tensor) const { return {tensor, 0, shape.tensors[tensor].row_bytes}; }

    // Copy positions [first, first + count) from or to rows that lie `stride` bytes apart.
    void read(Columns columns, size_t first, size_t count, void *rows, size_t stride) const;
    void write(Columns columns, size_t first, size_t count, const void *rows, size_t stride) const;
    // Copies positions [first, last) from a state of the same shape.
    void copy_from(const Kv &other, size_t first, size_t last) const;
};

} // namespace kvseq::state
