// The payload of a raw chunk: its rows as llama.cpp holds them, and all that compressing them later will need. So any
// process can compress any model's chunks, without that model. docs/format.md specifies the bytes.
#pragma once

#include "codec/common/geometry.h"
#include "store/record.h"

namespace kvseq {

struct RawChunk {
    // What is the same in all the chunks of one save.
    struct Description {
        state::Shape shape;
        codec::Geometry geometry;         // has no layers if the lossy codec cannot take this cache
        std::vector<Digest> profile_keys; // empty if no profile may be used
        // The rising positions from which the saved sequence is likely to go on. The last is its length.
        std::vector<uint32_t> ends;
    };

    Description description;
    uint32_t begin = 0;
    uint32_t count = 0;
    std::vector<View> tensors; // each has `count` rows, in position order

    // The result points into the record. Throws KVSEQ_ERR_FORMAT.
    static RawChunk read(const store::Record &record);
    // Returns the payload for `count` positions of `kv`, from `begin` on.
    static Bytes write(const Description &description, const state::Kv &kv, uint32_t begin, uint32_t count);

    // Copies its positions before `end`. Throws KVSEQ_ERR_FORMAT if `out` has another shape.
    void copy_to(const state::Kv &out, uint32_t end) const;
    // Returns the payload for its first `n_tokens` alone.
    Bytes shortened(uint32_t n_tokens) const;
};

// Does what RawChunk::copy_to() does, straight from a record's file. Returns false, and may leave anything at those
// positions, unless the file is intact, is still raw, and reaches `end`.
bool read_raw_chunk_into(const state::Kv &out, const Path &file, uint32_t end);

} // namespace kvseq
