// Coded chunks, as the codec is handed them.
#pragma once

#include "codec/common/payload.h"
#include "codec/lossy_v1/decoder.h"

namespace kvseq::codec {

// Chunks end at multiples of this, or at the sequence's end.
constexpr uint32_t kChunkTokens = 256;
// Prediction reaches back across chunks, as far as the last multiple of this. That bounds the memory
// of a restore and the work of a save, however long the sequence.
constexpr uint32_t kSegmentTokens = 4096;

constexpr size_t segment_of(size_t position) { return position / kSegmentTokens * kSegmentTokens; }

struct Base;

// A coded chunk of `count` tokens from position `begin`, of which the first `used` are wanted.
struct Piece {
    uint32_t begin = 0, count = 0, used = 0;
    View payload;
    std::shared_ptr<const Base> base; // for a delta
};

// The near-duplicate that deltas are coded from. None of its pieces is a delta.
struct Base {
    Tokens tokens;             // from position 0 to the pieces' end
    std::vector<Piece> pieces; // from the start of a segment
    std::shared_ptr<const void> storage;
};

// Pieces that follow one another, with their payloads read. Throws KVSEQ_ERR_FORMAT.
class Chain {
  public:
    explicit Chain(std::vector<Piece> all);

    std::vector<Piece> pieces;
    std::vector<Payload> payloads;

    // Cuts it into the stretches that predict from one another.
    std::vector<Chain> runs() const;
    std::vector<Span> spans() const;
    std::vector<View> sections_at(size_t stage, size_t n_stages) const;
};

} // namespace kvseq::codec
