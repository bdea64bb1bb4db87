// Parses llama.cpp's states. A head that is not llama.cpp's is an error. A body that is not understood is no error: it
// has no neutral form, and the result says why.
#include "state/llama_format.h"
#include "state/state.h"

#include <algorithm>
#include <stdexcept>

namespace kvseq::state {
namespace {

// ---- The head ----

constexpr uint32_t kSequenceFileMagic = 0x67677371; // "ggsq"
constexpr uint32_t kContextFileMagic = 0x6767736e;  // "ggsn"
constexpr uint32_t kContextFileVersion = 11;

// A file's tokens follow its magic number, its version and their count.
constexpr size_t kFileTokensOffset = 12;

// In place of a file's tokens, llama-server puts a marker, a version and a count, then the tokens, and then any media.
constexpr int32_t kSlotMarker = -1;
constexpr int32_t kSlotVersion = 1;
constexpr size_t kSlotHeaderWords = 3;

// A context's state starts with the name of the model's architecture. For a context buffer, which has no magic number,
// that is the only sign that the bytes are a state.
void skip_architecture(Reader &in) {
    constexpr uint32_t kMaxNameBytes = 64;
    const auto length = in.get<uint32_t>();
    if (length > 0 && length <= kMaxNameBytes) {
        const View name = in.take(length);
        const auto is_visible_ascii = [](uint8_t c) { return c >= '!' && c <= '~'; };
        if (std::all_of(name.data, name.data + name.size, is_visible_ascii)) {
            return;
        }
    }
    fail(KVSEQ_ERR_FORMAT, "not a llama.cpp state");
}

bool is_slot_token_area(const Tokens &area) {
    return area.size() >= kSlotHeaderWords && area[0] == kSlotMarker && area[1] == kSlotVersion &&
           static_cast<size_t>(area[2]) <= area.size() - kSlotHeaderWords;
}

using Dialects = std::vector<Dialect>;

uint32_t read_file_version(Reader &in) {
    in.take(sizeof kSequenceFileMagic);
    return in.get<uint32_t>();
}

Dialects dialects_of_sequence_file(uint32_t version) {
    switch (version) {
    case 4:
        return {Dialect::version_4};
    case 3:
        return {Dialect::version_3};
    case 2:
        return {Dialect::version_2, Dialect::version_2_one_stream};
    default:
        fail(KVSEQ_ERR_FORMAT, "a llama.cpp state file of version ", version, "; kvseq reads versions 2 to 4");
    }
}

Dialects dialects_of_context_file(uint32_t version) {
    if (version != kContextFileVersion) {
        fail(KVSEQ_ERR_FORMAT, "a llama.cpp state file of version ", version, "; kvseq reads version ",
             kContextFileVersion);
    }
    return {Dialect::version_4};
}

// Reads a file's token area, and sets the head's tokens. Returns the offset of the first of them.
size_t parse_file_tokens(Reader &in, Head &head) {
    Tokens area = in.array<int32_t>(in.get<uint32_t>());
    if (!is_slot_token_area(area)) {
        head.tokens = std::move(area);
        return kFileTokensOffset;
    }
    const int32_t *first_token = area.data() + kSlotHeaderWords;
    const int32_t n_tokens = area[2];
    head.form = Form::slot_file;
    head.tokens.assign(first_token, first_token + n_tokens);
    return kFileTokensOffset + kSlotHeaderWords * sizeof(int32_t);
}

// `in` is at the start of `bytes`, and is left at the body. Returns the dialects that the body may be in.
Dialects parse_head(Reader &in, View bytes, Head &head) {
    // A buffer has no version.
    Dialects dialects{Dialect::version_4, Dialect::version_3, Dialect::version_2, Dialect::version_2_one_stream};
    size_t tokens_offset = 0;
    switch (Reader(bytes).get<uint32_t>()) {
    case kSequenceBufferMagic:
        head.form = Form::sequence_buffer;
        in.take(kBufferHeadBytes);
        break;
    case kSequenceFileMagic:
        head.form = Form::sequence_file;
        dialects = dialects_of_sequence_file(read_file_version(in));
        tokens_offset = parse_file_tokens(in, head);
        break;
    case kContextFileMagic:
        head.form = Form::context_file;
        dialects = dialects_of_context_file(read_file_version(in));
        tokens_offset = parse_file_tokens(in, head);
        skip_architecture(in);
        break;
    default:
        head.form = Form::context_buffer;
        skip_architecture(in);
    }
    const size_t tokens_end = tokens_offset + sizeof(int32_t) * head.tokens.size();
    head.before_tokens.assign(bytes.data, bytes.data + tokens_offset);
    head.after_tokens.assign(bytes.data + tokens_end, bytes.data + in.offset());
    return dialects;
}

// ---- The body ----

// The sections that llama-server may add to a slot file, after the memory.
constexpr uint32_t kSlotCheckpointsMagic = 0x504b4353; // "SCKP"
constexpr uint32_t kSlotDraftMagic = 0x54464453;       // "SDFT"

// Every ggml_type is below this.
constexpr int32_t kTypeLimit = 256;

// These end the parse of a body: one that is no attention cache, and a valid cache that has no neutral form.
struct NotACache : std::runtime_error {
    using runtime_error::runtime_error;
};
struct NoNeutralForm : std::runtime_error {
    using runtime_error::runtime_error;
};

void expect(bool condition, const char *problem) {
    if (!condition) {
        throw NotACache(problem);
    }
}

// What must be known to parse a body, though its bytes do not say.
struct BodyVariant {
    Dialect dialect = Dialect::version_4;
    bool has_values = true;
    bool has_extras = false;
};

// A stream's cells, in the order in which they are saved.
struct SavedCells {
    std::vector<uint32_t> positions;
    Tokens tokens;        // empty unless the extras have them
    int32_t sequence = 0; // the first cell's owner
    bool has_one_owner = true;
    // For text, M-RoPE's x and y are either 0 throughout, or the position throughout.
    bool xy_is_zero = true;
    bool xy_is_position = true;
};

// Throws unless the bytes that are left can hold that many cells.
void check_cell_count(Reader in, uint32_t n_cells) {
    expect(n_cells <= kMaxTokens, "an impossible number of cells");
    if (n_cells <= in.left() / kCellBytes) {
        return;
    }
    // Either the state is cut short, or the count is nonsense. A first cell with one owner suggests the former.
    in.get<uint32_t>();
    const auto n_owners = in.get<uint32_t>();
    expect(n_owners == 1, "an impossible number of cells");
    throw Truncated();
}

SavedCells read_cells(Reader &in, uint32_t n_cells, BodyVariant variant) {
    check_cell_count(in, n_cells);
    SavedCells cells;
    cells.positions.reserve(n_cells);
    for (uint32_t cell = 0; cell < n_cells; ++cell) {
        const auto position = in.get<uint32_t>();
        cells.positions.push_back(position);
        const auto n_owners = in.get<uint32_t>();
        expect(n_owners > 0 && n_owners <= kMaxSequences, "a cell with no valid owner");

        if (variant.has_extras) {
            const auto x = in.get<uint32_t>();
            const auto y = in.get<uint32_t>();
            if (has_token_in_extras(variant.dialect)) {
                cells.tokens.push_back(in.get<int32_t>());
            }
            cells.xy_is_zero = cells.xy_is_zero && x == 0 && y == 0;
            cells.xy_is_position = cells.xy_is_position && x == position && y == position;
        }

        const auto first_owner = load<int32_t>(in.take(n_owners, sizeof(int32_t)).data);
        if (cell == 0) {
            cells.sequence = first_owner;
        }
        if (n_owners != 1 || first_owner != cells.sequence) {
            cells.has_one_owner = false;
        }
    }
    return cells;
}

Extras extras_of(const SavedCells &cells, BodyVariant variant) {
    if (!variant.has_extras) {
        return Extras::none;
    }
    return cells.xy_is_position ? Extras::position_and_token : Extras::token;
}

// Describes the cells in `layout`. Returns whether they are one sequence's text, at consecutive positions.
bool place_cells(const SavedCells &cells, BodyVariant variant, Layout &layout) {
    const std::vector<uint32_t> &positions = cells.positions;
    const auto n_cells = static_cast<uint32_t>(positions.size());
    layout.sequence = cells.sequence;
    layout.begin = *std::min_element(positions.begin(), positions.end());
    layout.extras = extras_of(cells, variant);
    layout.cell_tokens.resize(cells.tokens.size());

    constexpr uint32_t kNoCell = UINT32_MAX;
    layout.cells.assign(n_cells, kNoCell);
    for (uint32_t cell = 0; cell < n_cells; ++cell) {
        const uint32_t index = positions[cell] - layout.begin;
        if (index >= n_cells || layout.cells[index] != kNoCell) {
            return false; // The positions have a gap, or one of them repeats.
        }
        layout.cells[index] = cell;
        if (layout.has_cell_tokens()) {
            layout.cell_tokens[index] = cells.tokens[cell];
        }
    }
    if (std::is_sorted(positions.begin(), positions.end())) {
        layout.cells.clear();
    }
    const bool is_text = cells.xy_is_zero || cells.xy_is_position;
    return cells.has_one_owner && is_text && layout.begin <= kMaxTokens;
}

// Reads the size of a transposed V's rows, and notes that of its elements, which every layer must share.
uint64_t read_transposed_row_bytes(Reader &in, uint32_t layer, Layout &layout) {
    const auto element_bytes = in.get<uint32_t>();
    expect(element_bytes == sizeof(uint16_t) || element_bytes == sizeof(float), "an impossible element size");
    expect(layer == 0 || element_bytes == layout.v_element_bytes, "an impossible element size");
    layout.v_element_bytes = element_bytes;
    const auto n_channels = in.get<uint32_t>();
    return uint64_t{element_bytes} * n_channels;
}

// Describes a stream's tensors in `layout`, and returns where each one's content starts.
std::vector<uint8_t *> parse_tensors(Reader &in, Layout &layout, BodyVariant variant) {
    const auto transposed_flag = in.get<uint32_t>();
    const auto n_layers = in.get<uint32_t>();
    expect(transposed_flag <= 1 && n_layers > 0 && n_layers <= kMaxLayers, "an impossible cache header");
    layout.shape = {};
    if (has_hadamard_sizes(variant.dialect)) {
        layout.shape.hadamard_k = in.get<uint32_t>();
        layout.shape.hadamard_v = in.get<uint32_t>();
    }
    const bool is_v_transposed = transposed_flag == 1;
    // An MLA cache has no V to give an element size, but build() must still be able to write its flag.
    layout.v_element_bytes = is_v_transposed ? sizeof(uint16_t) : 0;

    std::vector<uint8_t *> data;
    const uint32_t n_saved_tensors = variant.has_values ? 2 * n_layers : n_layers;
    for (uint32_t i = 0; i < n_saved_tensors; ++i) {
        const auto type = in.get<int32_t>();
        const bool is_transposed = is_v_transposed && i >= n_layers;
        const uint64_t row_bytes =
            is_transposed ? read_transposed_row_bytes(in, i - n_layers, layout) : in.get<uint64_t>();
        expect(type >= 0 && type < kTypeLimit && row_bytes > 0 && row_bytes <= kMaxRowBytes,
               "an impossible tensor header");
        layout.shape.tensors.push_back({type, static_cast<uint32_t>(row_bytes)});
        // One type of view serves for reading and writing. The caller knows whether its bytes may be written.
        data.push_back(const_cast<uint8_t *>(in.take(layout.n_tokens, row_bytes).data));
    }
    layout.shape.tensors.resize(size_t{2} * n_layers);
    expect(has_valid_v_elements(layout), "an impossible element size");
    return data;
}

bool starts_with_memory(View trailer) {
    if (trailer.size < sizeof(uint32_t)) {
        return trailer.size > 0;
    }
    const auto magic = load<uint32_t>(trailer.data);
    return magic != kSlotCheckpointsMagic && magic != kSlotDraftMagic;
}

// Sets `parsed.kv`, or throws Truncated, NotACache or NoNeutralForm.
void parse_body_as(BodyVariant variant, Reader in, Parsed &parsed) {
    Layout &layout = parsed.layout;
    layout.dialect = variant.dialect;
    layout.n_streams = has_stream_count(variant.dialect) ? in.get<uint32_t>() : 1;
    expect(layout.n_streams > 0 && layout.n_streams <= kMaxSequences, "an impossible number of streams");

    // Every stream is parsed, even once there can be no neutral form, so that damage is always noticed.
    size_t n_used_streams = 0;
    bool is_text_sequence = false;
    std::vector<uint8_t *> data;
    for (uint32_t stream = 0; stream < layout.n_streams; ++stream) {
        const auto n_cells = in.get<uint32_t>();
        if (n_cells == 0) {
            continue;
        }
        ++n_used_streams;
        layout.stream = stream;
        layout.n_tokens = n_cells;
        is_text_sequence = place_cells(read_cells(in, n_cells, variant), variant, layout);
        data = parse_tensors(in, layout, variant);
    }
    if (n_used_streams == 0) {
        throw NoNeutralForm("it holds no tokens");
    }
    if (n_used_streams > 1 || !is_text_sequence) {
        throw NoNeutralForm("it is not one sequence of text");
    }

    layout.trailer = in.rest().copy();
    parsed.has_more_memory = starts_with_memory(layout.trailer);
    parsed.kv = make_kv(layout, std::move(data));
}

// Sets `parsed.kv`, or else the members that say why not.
void try_parse_body_as(BodyVariant variant, const Reader &in, Parsed &parsed) {
    try {
        parse_body_as(variant, in, parsed);
    } catch (const Truncated &) {
        parsed.problem = "it ends early";
        parsed.is_truncated = true;
    } catch (const NotACache &problem) {
        parsed.problem = problem.what();
        parsed.is_damaged = true;
    } catch (const NoNeutralForm &problem) {
        parsed.problem = problem.what();
    }
}

// Nothing flags whether the cells have extras, so this tries both. Most models have none, so if both attempts fail, it
// is the first that explains why.
Parsed parse_body(const Reader &in, Dialect dialect, bool has_values) {
    BodyVariant variant;
    variant.dialect = dialect;
    variant.has_values = has_values;
    Parsed without_extras;
    try_parse_body_as(variant, in, without_extras);
    if (without_extras.kv) {
        return without_extras;
    }

    variant.has_extras = true;
    Parsed with_extras;
    with_extras.layout = without_extras.layout;
    try_parse_body_as(variant, in, with_extras);
    if (with_extras.kv) {
        return with_extras;
    }
    // The layout keeps what either attempt learned, because a context's fingerprint includes its `v_element_bytes`.
    without_extras.layout = std::move(with_extras.layout);
    return without_extras;
}

// If the body is in none of the dialects, it is the first that explains why.
Parsed parse_body_in_any(const Dialects &dialects, const Reader &in, bool has_values) {
    Parsed in_first = parse_body(in, dialects.front(), has_values);
    for (size_t i = 1; i < dialects.size() && !in_first.kv; ++i) {
        Parsed in_other = parse_body(in, dialects[i], has_values);
        if (in_other.kv) {
            return in_other;
        }
    }
    return in_first;
}

} // namespace

Parsed parse(View bytes, bool has_values) {
    if (bytes.size == 0) {
        fail(KVSEQ_ERR_FORMAT, "the state is empty");
    }
    Reader in(bytes);
    Head head;
    Dialects dialects;
    try {
        dialects = parse_head(in, bytes, head);
    } catch (const Truncated &) {
        fail(KVSEQ_ERR_FORMAT, "the state is truncated within its header");
    }
    Parsed parsed = parse_body_in_any(dialects, in, has_values);
    parsed.layout.head = std::move(head);
    return parsed;
}

void set_hadamard(Parsed &parsed, uint32_t hadamard_k, uint32_t hadamard_v) {
    parsed.layout.shape.hadamard_k = hadamard_k;
    parsed.layout.shape.hadamard_v = hadamard_v;
    parsed.kv->shape = parsed.layout.shape;
}

Parsed parse_as(View bytes, const Layout &known) {
    Parsed parsed = parse(bytes, known.shape.has_values());
    if (parsed.kv && !has_hadamard_sizes(parsed.layout.dialect)) {
        set_hadamard(parsed, known.shape.hadamard_k, known.shape.hadamard_v);
    }
    return parsed;
}

Parsed parse_window(View bytes, const Parsed &whole) {
    if (!whole.kv || !whole.has_more_memory) {
        return {};
    }
    const size_t trailer_bytes = whole.layout.trailer.size();
    const View trailer(bytes.data + bytes.size - trailer_bytes, trailer_bytes);
    Parsed window = parse_body(Reader(trailer), whole.layout.dialect, whole.kv->shape.has_values());
    if (!window.kv || window.kv->end() != whole.kv->end()) {
        return {};
    }
    window.kv->converter = whole.kv->converter;
    return window;
}

} // namespace kvseq::state
