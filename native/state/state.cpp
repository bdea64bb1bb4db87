#include "state/state.h"

#include <algorithm>
#include <array>

namespace kvseq::state {
namespace {

constexpr uint32_t kSequenceBuffer = 0xaf143cd8;
constexpr uint32_t kSequenceFile = 0x67677371, kSequenceFileVersion = 4;
constexpr uint32_t kContextFile = 0x6767736e, kContextFileVersion = 11;
constexpr uint32_t kSlotCheckpoints = 0x504b4353, kSlotDraft = 0x54464453;
constexpr uint32_t kMostStreams = 256, kMostTokens = 1 << 24;
constexpr size_t kCellBytes = 12, kExtraBytes = 12, kTensorHeaderBytes = 12;

// Ends the parse of a body that has no neutral form.
struct Obstacle : std::runtime_error {
    Obstacle(const char *what, bool is_damage) : runtime_error(what), damaged(is_damage) {}
    bool damaged;
};

void expect(bool condition, const char *what) {
    if (!condition) {
        throw Obstacle{what, true};
    }
}

void skip_architecture(Reader &in) {
    const auto length = in.get<uint32_t>();
    const auto is_name = [](uint8_t c) { return c > ' ' && c < 0x7f; };
    const View name = length > 0 && length <= 64 ? in.take(length) : View();
    if (name.size == 0 || !std::all_of(name.data, name.data + name.size, is_name)) {
        fail(KVSEQ_ERR_FORMAT, "not a llama.cpp state");
    }
}

void check_version(Reader &in, uint32_t known) {
    if (const auto version = in.get<uint32_t>(); version != known) {
        fail(KVSEQ_ERR_FORMAT, "a llama.cpp state file of version ", version, "; kvseq reads version ", known);
    }
}

Head parse_head(Reader &in, View bytes) {
    Head head;
    const auto magic = Reader(bytes).get<uint32_t>();
    size_t lead = 0, n_tokens = 0;
    if (magic == kSequenceBuffer) {
        in.take(8);
    } else if (magic == kSequenceFile || magic == kContextFile) {
        head.form = magic == kSequenceFile ? Form::sequence_file : Form::context_file;
        in.take(4);
        check_version(in, magic == kSequenceFile ? kSequenceFileVersion : kContextFileVersion);
        head.tokens = in.array<int32_t>(in.get<uint32_t>());
        lead = 12;
        const Tokens &area = head.tokens; // llama-server packs it: -1, version, count, tokens, media
        if (area.size() >= 3 && area[0] == -1 && area[1] == 1 && static_cast<size_t>(area[2]) <= area.size() - 3) {
            head.form = Form::slot_file;
            head.tokens = Tokens(area.begin() + 3, area.begin() + 3 + area[2]);
            lead += 12;
        }
        n_tokens = head.tokens.size();
        if (magic == kContextFile) {
            skip_architecture(in);
        }
    } else {
        head.form = Form::context_buffer;
        skip_architecture(in);
    }
    head.lead.assign(bytes.data, bytes.data + lead);
    head.bridge.assign(bytes.data + lead + 4 * n_tokens, bytes.data + in.offset());
    return head;
}

// Returns whether the cells are text, at one sequence's consecutive positions.
bool parse_cells(Reader &in, Layout &layout, bool has_extras) {
    const uint32_t n = layout.n_tokens;
    expect(n <= kMostTokens, "an impossible number of cells");
    if (n > in.left() / kCellBytes) {
        expect(in.left() < 8 || load<uint32_t>(Reader(in).take(8).data + 4) == 1, "an impossible number of cells");
        throw Truncated();
    }
    std::vector<uint32_t> positions(n);
    Tokens tokens(has_extras ? n : 0);
    bool one_sequence = true, flat = true, diagonal = true;
    for (uint32_t cell = 0; cell < n; ++cell) {
        positions[cell] = in.get<uint32_t>();
        const auto n_owners = in.get<uint32_t>();
        expect(n_owners > 0 && n_owners <= kMostStreams, "a cell with no valid owner");
        if (has_extras) {
            const auto x = in.get<uint32_t>(), y = in.get<uint32_t>();
            tokens[cell] = in.get<int32_t>();
            flat &= x == 0 && y == 0;
            diagonal &= x == positions[cell] && y == x;
        }
        const auto owner = load<int32_t>(in.take(n_owners, 4).data);
        layout.sequence = cell == 0 ? owner : layout.sequence;
        one_sequence &= n_owners == 1 && owner == layout.sequence;
    }
    layout.begin = *std::min_element(positions.begin(), positions.end());
    layout.extras = !has_extras ? Extras::none : diagonal ? Extras::position_and_token : Extras::token;
    layout.cells.assign(n, n);
    layout.cell_tokens = tokens;
    for (uint32_t cell = 0; cell < n; ++cell) {
        const uint32_t row = positions[cell] - layout.begin;
        if (row >= n || layout.cells[row] != n) {
            return false;
        }
        layout.cells[row] = cell;
        if (has_extras) {
            layout.cell_tokens[row] = tokens[cell];
        }
    }
    if (std::is_sorted(positions.begin(), positions.end())) {
        layout.cells.clear();
    }
    return one_sequence && (flat || diagonal) && layout.begin <= kMostTokens;
}

// Whether transposed V is made of elements that suit its type.
bool elements_fit(const Layout &layout) {
    const std::vector<TensorShape> &tensors = layout.shape.tensors;
    const auto fits = [&](const TensorShape &tensor) {
        return tensor.row_bytes % layout.v_element == 0 && (tensor.type != kTypeF16 || layout.v_element == 2);
    };
    return layout.v_element == 0 ||
           std::all_of(tensors.data() + layout.shape.n_layers(), tensors.data() + tensors.size(), fits);
}

std::vector<uint8_t *> parse_tensors(Reader &in, Layout &layout, bool has_values) {
    const auto transposed = in.get<uint32_t>(), n_layers = in.get<uint32_t>();
    expect(transposed <= 1 && n_layers > 0 && n_layers <= kMostLayers, "an impossible cache header");
    layout.shape = {};
    layout.shape.hadamard_k = in.get<uint32_t>();
    layout.shape.hadamard_v = in.get<uint32_t>();
    layout.v_element = 2 * transposed;
    std::vector<uint8_t *> data;
    for (uint32_t i = 0; i < (has_values ? 2 : 1) * n_layers; ++i) {
        const auto type = in.get<int32_t>();
        uint64_t row_bytes = 0;
        if (transposed && i >= n_layers) {
            const auto element = in.get<uint32_t>();
            expect((element == 2 || element == 4) && (i == n_layers || element == layout.v_element),
                   "an impossible element size");
            layout.v_element = element;
            row_bytes = uint64_t{element} * in.get<uint32_t>();
        } else {
            row_bytes = in.get<uint64_t>();
        }
        expect(type >= 0 && type < 256 && row_bytes > 0 && row_bytes <= kMostRowBytes, "an impossible tensor header");
        layout.shape.tensors.push_back({type, static_cast<uint32_t>(row_bytes)});
        data.push_back(const_cast<uint8_t *>(in.take(layout.n_tokens, row_bytes).data));
    }
    layout.shape.tensors.resize(size_t{2} * n_layers);
    data.resize(size_t{2} * n_layers);
    expect(elements_fit(layout), "an impossible element size");
    return data;
}

void parse_body(Reader in, Parsed &parsed, bool has_values, bool has_extras) {
    Layout &layout = parsed.layout;
    layout.n_streams = in.get<uint32_t>();
    expect(layout.n_streams > 0 && layout.n_streams <= kMostStreams, "an impossible number of streams");
    std::vector<uint8_t *> data;
    bool one_sequence = true;
    for (uint32_t stream = 0; stream < layout.n_streams; ++stream) {
        if (const auto n_cells = in.get<uint32_t>()) {
            layout.stream = stream;
            layout.n_tokens = n_cells;
            one_sequence &= parse_cells(in, layout, has_extras) && data.empty();
            data = parse_tensors(in, layout, has_values);
        }
    }
    if (data.empty() || !one_sequence) {
        throw Obstacle{data.empty() ? "it holds no tokens" : "it is not one sequence of text", false};
    }
    const uint32_t next = in.left() < 4 ? 0 : Reader(in).get<uint32_t>();
    parsed.goes_on = in.left() && next != kSlotCheckpoints && next != kSlotDraft;
    layout.trailer = in.rest().copy();
    parsed.kv = {layout.shape, layout.n_tokens, data, layout.v_element, layout.cells, nullptr, layout.begin};
}

void try_body(const Reader &in, Parsed &parsed, bool has_values) {
    for (const bool has_extras : {false, true}) { // nothing flags them; the first attempt explains a failure
        try {
            parse_body(in, parsed, has_values, has_extras);
            parsed.damaged = parsed.cut_short = false;
            break;
        } catch (const Truncated &) {
            parsed.obstacle = has_extras ? parsed.obstacle : "it ends early";
            parsed.cut_short |= !has_extras;
        } catch (const Obstacle &obstacle) {
            parsed.obstacle = has_extras ? parsed.obstacle : obstacle.what();
            parsed.damaged |= !has_extras && obstacle.damaged;
        }
    }
}

class Cursor {
  public:
    explicit Cursor(uint8_t *start) : at_(start) {}

    template <class T> void put(T value) { kvseq::put(skip(sizeof value), value); }
    void raw(View view) { std::copy_n(view.data, view.size, skip(view.size)); }
    uint8_t *skip(size_t count) { return std::exchange(at_, at_ + count); }

  private:
    uint8_t *at_;
};

} // namespace

const char *name_of(Form form) {
    return std::array{"sequence buffer", "sequence file", "server slot file", "context buffer", "context file"}.at(
        static_cast<size_t>(form));
}

Head Head::sequence_buffer(int32_t sequence) {
    Writer out;
    out.put(kSequenceBuffer);
    out.put(sequence);
    return {Form::sequence_buffer, {}, out.bytes, {}};
}

Layout Layout::for_range(int32_t id, const Tokens &tokens, size_t first, size_t last) const {
    Layout range = *this;
    range.head = Head::sequence_buffer(id);
    range.sequence = id;
    range.begin = static_cast<uint32_t>(first);
    range.n_tokens = static_cast<uint32_t>(last - first);
    range.cells.clear();
    range.cell_tokens = extras == Extras::none ? Tokens() : Tokens(tokens.data() + first, tokens.data() + last);
    range.trailer.clear();
    return range;
}

void Layout::write(Writer &out) const {
    out.block(head.lead);
    out.block(head.bridge);
    for (const uint32_t field : {n_streams, stream, static_cast<uint32_t>(sequence), n_tokens, v_element}) {
        out.varint(field);
    }
    shape.write(out);
    write_tokens(out, Tokens(cells.begin(), cells.end()));
    out.put(extras);
    write_tokens(out, cell_tokens);
}

Layout Layout::read(Reader &in) {
    Layout layout;
    layout.head.lead = in.block().copy();
    layout.head.bridge = in.block().copy();
    layout.n_streams = in.varint(kMostStreams);
    layout.stream = in.varint(kMostStreams);
    layout.sequence = static_cast<int32_t>(in.varint(UINT32_MAX));
    layout.n_tokens = in.varint(kMostTokens);
    layout.v_element = in.varint(4);
    layout.shape = Shape::read(in);
    const Tokens cells = read_tokens(in);
    layout.cells.assign(cells.begin(), cells.end());

    layout.extras = static_cast<Extras>(in.varint(static_cast<uint64_t>(Extras::position_and_token)));
    layout.cell_tokens = read_tokens(in);
    bool sound = layout.stream < layout.n_streams && layout.n_tokens > 0 && layout.v_element % 2 == 0;
    sound &= layout.cell_tokens.size() == (layout.extras == Extras::none ? 0 : layout.n_tokens);
    sound &= cells.empty() || cells.size() == layout.n_tokens;
    for (const uint32_t cell : layout.cells) {
        sound &= cell < layout.n_tokens;
    }
    require_sound(sound && elements_fit(layout), "an impossible state layout");
    require_sound(layout.n_tokens * layout.shape.token_bytes() <= kMostStateBytes, "a state of over a terabyte");
    return layout;
}

Parsed parse(View bytes, bool has_values) {
    if (bytes.size == 0) {
        fail(KVSEQ_ERR_FORMAT, "the state is empty");
    }
    Parsed parsed;
    Reader in(bytes);
    try {
        parsed.layout.head = parse_head(in, bytes);
    } catch (const Truncated &) {
        fail(KVSEQ_ERR_FORMAT, "the state is truncated within its header");
    }
    try_body(in, parsed, has_values);
    return parsed;
}

Parsed parse_window(View bytes, const Parsed &whole) {
    Parsed window;
    if (const size_t size = whole.layout.trailer.size(); whole.kv && whole.goes_on) {
        try_body(Reader({bytes.data + bytes.size - size, size}), window, whole.kv->shape.has_values());
    }
    if (!window.kv || window.kv->end() != whole.kv->end()) {
        return {};
    }
    window.kv->converter = whole.kv->converter;
    return window;
}

Built build(const Layout &layout) {
    const Shape &shape = layout.shape;
    const Head &head = layout.head;
    const size_t n = layout.n_tokens, cell_bytes = kCellBytes + (layout.extras == Extras::none ? 0 : kExtraBytes);
    const size_t n_tensors = shape.has_values() ? shape.tensors.size() : shape.n_layers();
    const size_t size = head.lead.size() + 4 * head.tokens.size() + head.bridge.size() + 4 +
                        size_t{4} * layout.n_streams + n * (cell_bytes + shape.token_bytes()) + 16 +
                        kTensorHeaderBytes * n_tensors + layout.trailer.size();
    Built built{Buffer<uint8_t>(size),
                {shape, layout.n_tokens, {}, layout.v_element, layout.cells, nullptr, layout.begin}};

    Cursor out(built.bytes.data());
    out.raw(head.lead);
    out.raw(head.tokens);
    out.raw(head.bridge);
    out.put(layout.n_streams);
    out.skip(size_t{4} * layout.stream); // an empty stream is a count of zero
    out.put(layout.n_tokens);
    uint8_t *cells = out.skip(n * cell_bytes);
    for (uint32_t row = 0; row < n; ++row) {
        Cursor cell(cells + cell_bytes * (layout.cells.empty() ? row : layout.cells[row]));
        cell.put(layout.begin + row);
        cell.put(uint32_t{1});
        if (layout.extras != Extras::none) {
            const uint32_t place = layout.extras == Extras::token ? 0 : layout.begin + row;
            cell.put(std::array{place, place});
            cell.put(layout.cell_tokens[row]);
        }
        cell.put(layout.sequence);
    }
    out.put(uint32_t{layout.v_element != 0});
    out.put(static_cast<uint32_t>(shape.n_layers()));
    out.put(shape.hadamard_k);
    out.put(shape.hadamard_v);
    for (size_t i = 0; i < n_tensors; ++i) {
        const TensorShape &tensor = shape.tensors[i];
        out.put(tensor.type);
        if (layout.v_element && i >= shape.n_layers()) {
            out.put(layout.v_element);
            out.put(tensor.row_bytes / layout.v_element);
        } else {
            out.put(uint64_t{tensor.row_bytes});
        }
        built.kv.data.push_back(out.skip(n * tensor.row_bytes));
    }
    built.kv.data.resize(shape.tensors.size());
    out.skip(size_t{4} * (layout.n_streams - layout.stream - 1));
    out.raw(layout.trailer);
    return built;
}

} // namespace kvseq::state
