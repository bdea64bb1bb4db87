// The .kvsq file: one llama.cpp state, as the same chunks that the store keeps.
#pragma once

#include "base/pages.h"
#include "codec/codec.h"
#include "state/state.h"

namespace kvseq::codec {

// A .kvsq file that has been parsed, but not decoded.
struct Container {
    Level level = Level::lossless;
    Digest weights;         // of the model that made the state
    uint64_t raw_bytes = 0; // the state's size
    // A state with no neutral form is opaque. Its layout holds only the head's form.
    state::Layout layout;
    // There are no chunks for an opaque state, or at `replay`.
    std::vector<ChunkView> chunks;
    // The tokens that prediction matches on: the state's own, or stand-ins for them.
    Tokens tokens;
    // A coded checkpoint: of the whole state if it is opaque, and otherwise of its trailer.
    View checkpoint;
    // Empty, unless decoding takes a forward pass of a model. It is then what the caller must know to run that.
    View forward;

    bool is_opaque() const { return layout.n_tokens == 0; }

    // Verifies the file's checksum, and throws KVSEQ_ERR_FORMAT for any damage. The result points into `file`.
    static Container read(View file);
};

// Makes the file for `state`, from which `parsed` was made. A state with no neutral form is kept whole and lossless.
// If the coding is not lossy, `release` gets each tensor once it is coded.
Bytes pack(View state, const state::Parsed &parsed, const Digest &weights, EncodeParams encode_params, Pool &pool,
           const ReleaseInput &release = {});

// Gives a copy of `file` whose Container::forward is `forward`.
Bytes with_forward(View file, View forward);

// Decodes the state. If there are no chunks, its attention cache is left as zeros. `converter` is for the types other
// than f16. If all the chunks are lossless, `release` gets their sections once they are decoded. `allocate` is
// called for the result, unless the state is opaque.
Buffer<uint8_t> unpack(const Container &container, const ProfileSource &profiles, const state::Converter *converter,
                       Pool &pool, const SideInformation *side_information = nullptr, const ReleaseInput &release = {},
                       const Allocator &allocate = {});

} // namespace kvseq::codec
