// A state's layout, and the form in which .kvsq files and checkpoints store it.
#include "state/llama_format.h"
#include "state/state.h"

#include <algorithm>

namespace kvseq::state {
namespace {

// One stored byte holds the extras, plus this many times the dialect.
constexpr uint8_t kDialectUnit = 16;

bool has_valid_cells(const Layout &layout) {
    const auto is_in_range = [&](uint32_t cell) { return cell < layout.n_tokens; };
    return layout.cells.empty() || (layout.cells.size() == layout.n_tokens &&
                                    std::all_of(layout.cells.begin(), layout.cells.end(), is_in_range));
}

bool is_consistent(const Layout &layout) {
    const size_t n_cell_tokens = layout.has_cell_tokens() ? layout.n_tokens : 0;
    const bool has_valid_streams =
        layout.stream < layout.n_streams && (has_stream_count(layout.dialect) || layout.n_streams == 1);
    return has_valid_streams && layout.n_tokens > 0 && layout.cell_tokens.size() == n_cell_tokens &&
           has_valid_cells(layout) && has_valid_v_elements(layout);
}

} // namespace

const char *name_of(Form form) {
    switch (form) {
    case Form::sequence_buffer:
        return "sequence buffer";
    case Form::sequence_file:
        return "sequence file";
    case Form::slot_file:
        return "server slot file";
    case Form::context_buffer:
        return "context buffer";
    case Form::context_file:
        return "context file";
    }
    return "state";
}

Head Head::sequence_buffer(int32_t sequence) {
    Writer out;
    out.put(kSequenceBufferMagic);
    out.put(sequence);
    Head head;
    head.form = Form::sequence_buffer;
    head.after_tokens = std::move(out.bytes);
    return head;
}

bool has_valid_v_elements(const Layout &layout) {
    const uint32_t element_bytes = layout.v_element_bytes;
    if (element_bytes == 0) {
        return true;
    }
    if (element_bytes != sizeof(uint16_t) && element_bytes != sizeof(float)) {
        return false;
    }
    const auto suits_elements = [&](const TensorShape &tensor) {
        return tensor.row_bytes % element_bytes == 0 && (tensor.type != kTypeF16 || element_bytes == sizeof(uint16_t));
    };
    const std::vector<TensorShape> &tensors = layout.shape.tensors;
    return std::all_of(tensors.data() + layout.shape.n_layers(), tensors.data() + tensors.size(), suits_elements);
}

Kv make_kv(const Layout &layout, std::vector<uint8_t *> data) {
    Kv kv;
    kv.shape = layout.shape;
    kv.begin = layout.begin;
    kv.n_tokens = layout.n_tokens;
    kv.v_element_bytes = layout.v_element_bytes;
    kv.cells = layout.cells;
    kv.data = std::move(data);
    kv.data.resize(layout.shape.tensors.size()); // An MLA cache has no bytes for its empty Vs.
    return kv;
}

Layout Layout::for_range(int32_t id, const Tokens &tokens, size_t first, size_t last) const {
    Layout range = *this;
    range.head = Head::sequence_buffer(id);
    range.sequence = id;
    range.begin = static_cast<uint32_t>(first);
    range.n_tokens = static_cast<uint32_t>(last - first);
    range.cells.clear();
    range.cell_tokens.clear();
    if (has_cell_tokens()) {
        range.cell_tokens.assign(tokens.data() + first, tokens.data() + last);
    }
    range.trailer.clear();
    return range;
}

void Layout::write(Writer &out) const {
    out.block(head.before_tokens);
    out.block(head.after_tokens);
    out.varint(n_streams);
    out.varint(stream);
    out.varint(static_cast<uint32_t>(sequence));
    out.varint(n_tokens);
    out.varint(v_element_bytes);
    shape.write(out);
    write_tokens(out, Tokens(cells.begin(), cells.end()));
    out.varint(static_cast<uint64_t>(extras) + kDialectUnit * static_cast<uint64_t>(dialect));
    write_tokens(out, cell_tokens);
}

Layout Layout::read(Reader &in) {
    Layout layout;
    layout.head.before_tokens = in.block().copy();
    layout.head.after_tokens = in.block().copy();
    layout.n_streams = in.varint(kMaxSequences);
    layout.stream = in.varint(kMaxSequences);
    layout.sequence = static_cast<int32_t>(in.varint(UINT32_MAX));
    layout.n_tokens = in.varint(kMaxTokens);
    layout.v_element_bytes = in.varint(sizeof(float));
    layout.shape = Shape::read(in);
    const Tokens stored_cells = read_tokens(in);
    layout.cells.assign(stored_cells.begin(), stored_cells.end());
    const auto extras_and_dialect = in.get<uint8_t>();
    layout.extras = static_cast<Extras>(extras_and_dialect % kDialectUnit);
    layout.dialect = static_cast<Dialect>(extras_and_dialect / kDialectUnit);
    require_valid(layout.extras <= Extras::position_and_token && layout.dialect <= Dialect::version_2_one_stream,
                  "an impossible state layout");
    layout.cell_tokens = read_tokens(in);

    require_valid(is_consistent(layout), "an impossible state layout");
    require_valid(layout.n_tokens * layout.shape.token_bytes() <= kMaxStateBytes, "a state of over a terabyte");
    return layout;
}

} // namespace kvseq::state
