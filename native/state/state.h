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

// All of a state but its tensors' content: enough to build the same bytes again.
struct Layout {
    Head head;
    uint32_t n_streams = 1, stream = 0;
    int32_t sequence = 0;
    Shape shape;
    uint32_t n_tokens = 0, v_element = 0;
    std::vector<uint32_t> cells; // these three as in Kv
    Bytes trailer;               // a slot file's checkpoints and draft state

    // Leaves out the head's tokens and the trailer, which the caller codes.
    void write(Writer &out) const;
    static Layout read(Reader &in);
};

struct Parsed {
    Layout layout; // only the head, if there is no `kv`
    // Set if the body is one attention cache that holds one sequence, at positions 0 to n - 1.
    std::optional<Kv> kv;
    std::string obstacle; // otherwise, why not
    bool damaged = false; // the body is no attention cache at all
    bool cut_short = false;
};

// Throws KVSEQ_ERR_FORMAT unless `bytes` begin as a state does. The result points into `bytes`.
Parsed parse(View bytes);

struct Built {
    Buffer<uint8_t> bytes;
    Kv kv; // points into `bytes`; the tensors are zero until written
};

Built build(const Layout &layout);

} // namespace kvseq::state
