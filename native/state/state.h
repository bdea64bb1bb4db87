// Parses llama.cpp's saved states into the neutral form, and builds them from it.
//
// A state is a head, a body and a trailer. The body is the attention cache that keeps every position. The trailer is
// all that follows it: a sliding window, recurrent state, or what llama-server adds to a slot file. docs/format.md
// describes the bytes.
#pragma once

#include "base/buffer.h"
#include "state/kv.h"

#include <optional>
#include <string>

namespace kvseq::state {

// What wrote a state. The numbers are stored.
enum class Form : uint8_t {
    sequence_buffer, // llama_state_seq_get_data()
    sequence_file,   // llama_state_seq_save_file()
    slot_file,       // llama-server's /slots
    context_buffer,  // llama_state_get_data()
    context_file,    // llama_state_save_file()
};

const char *name_of(Form form);

// What comes before the body: the bytes of `before_tokens`, then the tokens, then the bytes of `after_tokens`. A buffer
// has no tokens, and all of its head is in `after_tokens`.
struct Head {
    Form form = Form::sequence_buffer;
    Bytes before_tokens;
    Bytes after_tokens;
    Tokens tokens;

    static Head sequence_buffer(int32_t sequence);
};

// The format's limit on the size of a state.
constexpr uint64_t kMaxStateBytes = uint64_t{1} << 40;
// A sequence buffer's head is a magic number and the sequence's id.
constexpr size_t kBufferHeadBytes = 8;

// Gives what follows a sequence buffer's head.
inline View body_of(View buffer) {
    Reader in(buffer);
    in.take(kBufferHeadBytes);
    return in.rest();
}

// How a build of llama.cpp lays out the body, named by the version of its sequence files. The numbers are stored.
enum class Dialect : uint8_t {
    version_4,
    version_3,            // leaves out the Hadamard block sizes, even if the cache is rotated
    version_2,            // also leaves the token out of a cell's extras
    version_2_one_stream, // also leaves out the number of streams
};

inline bool has_hadamard_sizes(Dialect dialect) { return dialect == Dialect::version_4; }
inline bool has_token_in_extras(Dialect dialect) { return dialect <= Dialect::version_3; }
inline bool has_stream_count(Dialect dialect) { return dialect <= Dialect::version_2; }

// Some models keep extras in each cell: M-RoPE's x and y, and the token. The numbers are stored.
enum class Extras : uint8_t {
    none,
    token,              // x and y are 0
    position_and_token, // x and y are the position
};

// All of a state but its tensors' content. With that content, it is enough to build the same bytes again.
struct Layout {
    Head head;
    Dialect dialect = Dialect::version_4;
    // The cache's number of streams, the one stream that has cells, and the sequence that they belong to.
    uint32_t n_streams = 1;
    uint32_t stream = 0;
    int32_t sequence = 0;
    // The next five members mean what they do in Kv.
    Shape shape;
    uint32_t begin = 0;
    uint32_t n_tokens = 0;
    uint32_t v_element_bytes = 0;
    std::vector<uint32_t> cells;
    Extras extras = Extras::none;
    Tokens cell_tokens; // by position, if has_cell_tokens()
    Bytes trailer;

    bool has_cell_tokens() const { return extras != Extras::none && has_token_in_extras(dialect); }

    // Gives the layout of a buffer for sequence `id` that holds positions [first, last) of `tokens`, and nothing else.
    Layout for_range(int32_t id, const Tokens &tokens, size_t first, size_t last) const;

    // The stored form, which docs/format.md fixes. It leaves out `begin`, the trailer, and the head's form and tokens,
    // which the caller stores. read() throws KVSEQ_ERR_FORMAT, and any layout that it returns is safe to build().
    void write(Writer &out) const;
    static Layout read(Reader &in);
};

struct Parsed {
    // Without `kv`, only the head is complete.
    Layout layout;
    // Set if the body starts with an attention cache that holds one sequence of text, at consecutive positions.
    std::optional<Kv> kv;

    // Without `kv`, these say why: in words, whether the body is no attention cache at all, and whether it ends early.
    std::string problem;
    bool is_damaged = false;
    bool is_truncated = false;

    // With `kv`, this says whether another memory follows: a sliding window, or recurrent state.
    bool has_more_memory = false;
};

// Throws KVSEQ_ERR_FORMAT unless `bytes` begin as a state does. The result points into `bytes`.
// An MLA model's cache has no values, and nothing in the bytes says so. The caller must.
Parsed parse(View bytes, bool has_values = true);
// Parses a state of a host whose layout is known to be `known`, which supplies what the dialect leaves out.
Parsed parse_as(View bytes, const Layout &known);

// Parses the sliding window that follows the attention cache of `whole`, which was parsed from `bytes`. The result has
// an empty head, and no `kv` unless the trailer starts with a cache that ends at the same position.
Parsed parse_window(View bytes, const Parsed &whole);

// Sets the Hadamard block sizes of a parsed cache.
void set_hadamard(Parsed &parsed, uint32_t hadamard_k, uint32_t hadamard_v);

struct Built {
    Buffer<uint8_t> bytes;
    Kv kv; // points into `bytes`
};

// Builds a state whose tensors are to be filled through the result's `kv`. Until then they are as they were allocated.
Built build(const Layout &layout, const Allocator &allocate = {});

} // namespace kvseq::state
