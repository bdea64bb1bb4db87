// The .kvsq file: one llama.cpp state, as the same chunks that the store keeps.
#pragma once

#include "base/pages.h"
#include "codec/codec.h"
#include "state/state.h"

namespace kvseq::codec {

struct Container {
    Level level = Level::lossless;
    Digest weights;
    uint64_t raw_bytes = 0;
    state::Layout layout;          // for an opaque state, only the head's form
    std::vector<ChunkView> chunks; // none for an opaque state, or at `replay`
    Tokens tokens;                 // what prediction matches on: the state's own, or stand-ins
    View rest;                     // the whole state if it is opaque, and otherwise its trailer

    View forward; // for a file that takes a forward pass to decode: what the host must know of that
    bool is_opaque() const { return layout.n_tokens == 0; }

    // Throws KVSEQ_ERR_FORMAT. The result points into `file`.
    static Container read(View file);
};

// `state` is what `parsed` was made from. It is kept whole and lossless if `parsed` has no neutral form.
// If the recipe is not lossy, `release` gets each tensor once it is coded.
Bytes pack(View state, const state::Parsed &parsed, const Digest &weights, EncodeParams encode_params, Pool &pool,
           const ReleaseInput &release = {});
// The same file, with that `forward`.
Bytes with_forward(View file, View forward);

// Without chunks, the attention cache is left as zeros. `converter` is for the types other than f16.
// If all chunks are lossless, `release` gets their sections once they are decoded.
Buffer<uint8_t> unpack(const Container &container, const ProfileSource &profiles, const state::Converter *converter,
                       Pool &pool, const SideInformation *side_information = nullptr, const ReleaseInput &release = {});

} // namespace kvseq::codec
