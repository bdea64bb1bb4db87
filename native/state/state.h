// llama.cpp's saved states <-> the neutral form. docs/format.md describes their layout.
#pragma once

#include "base/buffer.h"
#include "state/kv.h"

#include <optional>

namespace kvseq::state {

enum class Form : uint8_t { sequence_buffer, sequence_file, slot_file, context_buffer, context_file };

const char *name_of(Form form);

// What comes before the memory's body: lead, then the tokens, then bridge.
struct Head {
    Form form = Form::sequence_buffer;
    Bytes lead, bridge;
    Tokens tokens;

    static Head sequence_buffer(int32_t sequence);
};

constexpr uint64_t kMostStateBytes = uint64_t{1} << 40;
constexpr size_t kBufferHeadBytes = 8;
// What follows a sequence buffer's head.
inline View body_of(View buffer) {
    Reader in(buffer);
    in.take(kBufferHeadBytes);
    return in.rest();
}

// Some models keep 12 more bytes in each cell: M-RoPE's x and y, and the token. For text, x and y are the
// position or else 0. The numbers are stored.
enum class Extras : uint8_t { none, token, position_and_token };

// All of a state but its tensors' content: enough to build the same bytes again.
struct Layout {
    Head head;
    uint32_t n_streams = 1, stream = 0;
    int32_t sequence = 0;
    Shape shape;
    uint32_t begin = 0, n_tokens = 0, v_element = 0;
    std::vector<uint32_t> cells; // these four as in Kv
    Extras extras = Extras::none;
    Tokens cell_tokens; // by position, if there are extras
    Bytes trailer;      // all that follows the attention cache

    // Of a buffer for sequence `id`, that holds those positions of `tokens` and nothing else.
    Layout for_range(int32_t id, const Tokens &tokens, size_t first, size_t last) const;

    // Leaves out `begin`, the head's tokens and the trailer, which the caller codes.
    void write(Writer &out) const;
    static Layout read(Reader &in);
};

struct Parsed {
    Layout layout; // only the head, if there is no `kv`
    // Set if the body starts with an attention cache that holds one sequence, at consecutive positions.
    std::optional<Kv> kv;
    std::string obstacle; // otherwise, why not
    bool damaged = false; // the body is no attention cache at all
    bool cut_short = false;
    bool goes_on = false; // another memory follows: a sliding window, or recurrent state
};

// Throws KVSEQ_ERR_FORMAT unless `bytes` begin as a state does. The result points into `bytes`.
// Nothing in the bytes says whether the cache has values, which an MLA model's does not.
Parsed parse(View bytes, bool has_values = true);

// The sliding window that follows the attention cache of `whole`, which was parsed from `bytes`. It has an empty
// head, and no `kv` unless the trailer starts with a cache that ends at the same position.
Parsed parse_window(View bytes, const Parsed &whole);

struct Built {
    Buffer<uint8_t> bytes;
    Kv kv; // points into `bytes`; the tensors are zero until written
};

Built build(const Layout &layout);

} // namespace kvseq::state
