// Builds the bytes that llama.cpp would have saved for a layout.
#include "state/llama_format.h"
#include "state/state.h"

#include <algorithm>

namespace kvseq::state {
namespace {

// Every count, flag, size and token in the headers and cells takes this many bytes.
constexpr size_t kFieldBytes = 4;
// A tensor's type, and then either its row's bytes, or its element's bytes and its number of channels.
constexpr size_t kTensorHeaderBytes = 12;

// Writes into a buffer that is known to be large enough.
class Cursor {
  public:
    explicit Cursor(uint8_t *start) : next_(start) {}

    // Leaves `count` bytes as they are, and returns where they start.
    uint8_t *skip(size_t count) {
        uint8_t *start = next_;
        next_ += count;
        return start;
    }
    template <class T> void put(T value) { kvseq::put(skip(sizeof value), value); }
    void raw(View view) { std::copy_n(view.data, view.size, skip(view.size)); }

  private:
    uint8_t *next_;
};

// The number of streams, each one's number of cells, whether V is transposed, the number of layers, and the two
// Hadamard block sizes.
size_t count_header_fields(const Layout &layout) {
    size_t n_fields = layout.n_streams + 2;
    if (has_stream_count(layout.dialect)) {
        n_fields += 1;
    }
    if (has_hadamard_sizes(layout.dialect)) {
        n_fields += 2;
    }
    return n_fields;
}

// An MLA cache's empty Vs are left out of its state.
size_t count_saved_tensors(const Shape &shape) { return shape.has_values() ? shape.tensors.size() : shape.n_layers(); }

size_t state_bytes(const Layout &layout) {
    const Head &head = layout.head;
    const size_t head_bytes =
        head.before_tokens.size() + sizeof(int32_t) * head.tokens.size() + head.after_tokens.size();
    const size_t cell_bytes = layout.n_tokens * bytes_per_cell(layout);
    const size_t header_bytes =
        kFieldBytes * count_header_fields(layout) + kTensorHeaderBytes * count_saved_tensors(layout.shape);
    const size_t tensor_bytes = layout.n_tokens * layout.shape.token_bytes();
    return head_bytes + cell_bytes + header_bytes + tensor_bytes + layout.trailer.size();
}

// An empty stream is a cell count of zero.
void write_empty_streams(Cursor &out, size_t count) {
    std::fill_n(out.skip(count * kFieldBytes), count * kFieldBytes, 0);
}

void write_cells(Cursor &out, const Layout &layout) {
    constexpr uint32_t kOneOwner = 1;
    const size_t cell_bytes = bytes_per_cell(layout);
    uint8_t *cells = out.skip(layout.n_tokens * cell_bytes);
    for (uint32_t index = 0; index < layout.n_tokens; ++index) {
        const uint32_t position = layout.begin + index;
        const uint32_t cell_index = layout.cells.empty() ? index : layout.cells[index];
        Cursor cell(cells + cell_index * cell_bytes);
        cell.put(position);
        cell.put(kOneOwner);
        if (layout.extras != Extras::none) {
            const uint32_t x_and_y = layout.extras == Extras::position_and_token ? position : 0;
            cell.put(x_and_y);
            cell.put(x_and_y);
        }
        if (layout.has_cell_tokens()) {
            cell.put(layout.cell_tokens[index]);
        }
        cell.put(layout.sequence);
    }
}

// Writes the headers, leaves room for each tensor's content, and returns where each one's starts.
std::vector<uint8_t *> write_tensors(Cursor &out, const Layout &layout) {
    const Shape &shape = layout.shape;
    const bool is_v_transposed = layout.v_element_bytes != 0;
    out.put<uint32_t>(is_v_transposed ? 1 : 0);
    out.put(static_cast<uint32_t>(shape.n_layers()));
    if (has_hadamard_sizes(layout.dialect)) {
        out.put(shape.hadamard_k);
        out.put(shape.hadamard_v);
    }

    std::vector<uint8_t *> data;
    for (size_t i = 0; i < count_saved_tensors(shape); ++i) {
        const TensorShape &tensor = shape.tensors[i];
        out.put(tensor.type);
        if (is_v_transposed && i >= shape.n_layers()) {
            out.put(layout.v_element_bytes);
            out.put(tensor.row_bytes / layout.v_element_bytes);
        } else {
            out.put(uint64_t{tensor.row_bytes});
        }
        data.push_back(out.skip(size_t{layout.n_tokens} * tensor.row_bytes));
    }
    return data;
}

} // namespace

size_t bytes_per_cell(const Layout &layout) {
    if (layout.extras == Extras::none) {
        return kCellBytes;
    }
    return kCellBytes + kFieldBytes * (layout.has_cell_tokens() ? 3 : 2); // x and y, and the token
}

Built build(const Layout &layout, const Allocator &allocate) {
    const size_t size = state_bytes(layout);
    Built built;
    built.bytes = allocate ? allocate(size) : Buffer<uint8_t>(size);
    Cursor out(built.bytes.data());
    out.raw(layout.head.before_tokens);
    out.raw(layout.head.tokens);
    out.raw(layout.head.after_tokens);

    if (has_stream_count(layout.dialect)) {
        out.put(layout.n_streams);
    }
    write_empty_streams(out, layout.stream);
    out.put(layout.n_tokens);
    write_cells(out, layout);
    built.kv = make_kv(layout, write_tensors(out, layout));
    write_empty_streams(out, layout.n_streams - layout.stream - 1);

    out.raw(layout.trailer);
    return built;
}

} // namespace kvseq::state
