// Reads stored chunks into llama.cpp states.
//
// A chunk may have been predicted from a draft model's stored KV, which is then decoded first. The base of such a
// chunk is the draft model's chunk that holds its last position, so it is evicted and removed as a delta is.
#pragma once

#include "cache/load.h"

namespace kvseq {

// A chunk of the target that is predicted from a draft model's KV.
struct DraftedChunk {
    Range range;
    Digest base;
};

// The shape of the f16 cache that a profile for the draft predictor reads.
state::Shape draft_kv_shape(const codec::Profile &profile);

// Decodes the KV of one sequence of tokens. It borrows all of its arguments. Its methods throw KVSEQ_ERR_FORMAT, or
// KVSEQ_ERR_CANCELLED soon after `stop` becomes true.
class ChunkDecoder {
  public:
    ChunkDecoder(CacheResources &resources, const Tokens &tokens, Pool &pool, const std::atomic<bool> &stop)
        : resources_(resources), tokens_(tokens), pool_(pool), stop_(stop) {}

    // Returns a state for `sequence` that is laid out as `layout` and ends with `trailer`. It holds a range of a path,
    // from the start of the chunk that holds the range's first position. It stops short at a record that cannot be
    // read, and has no tokens if that is the first.
    state::Built read(const store::Match &path, Range range, const state::Layout &layout, SeqId sequence,
                      View trailer = {}) const;

    // The draft model's KV at the positions of those chunks, which follow one another.
    state::Built decode_draft_kv(const codec::Profile &profile, const std::vector<DraftedChunk> &chunks) const;

  private:
    state::Built allocate(Range range, const state::Layout &layout, SeqId sequence, View trailer) const;
    // Copies the raw chunks that lie in `out`, and returns the ranges that are left.
    std::vector<Range> read_raw_chunks(const state::Kv &out, const store::Match &path) const;
    // Loads and decodes a range of `out`, and returns how far that got.
    size_t read_compressed_chunks(const state::Kv &out, const store::Match &path, Range range) const;

    // `out` starts where one of the chunks does. Those before it only serve for prediction.
    void decode_into(const state::Kv &out, const LoadedChunks &loaded) const;
    // The same for the chunks at indices [first, last), which have one profile.
    void decode_with_one_profile(const state::Kv &out, const LoadedChunks &loaded, size_t first, size_t last) const;

    CacheResources &resources_;
    const Tokens &tokens_;
    Pool &pool_;
    const std::atomic<bool> &stop_;
};

} // namespace kvseq
