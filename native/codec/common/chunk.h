// Coded chunks, as the codec is handed them.
#pragma once

#include "codec/common/payload.h"

#include <memory>

namespace kvseq::codec {

// Chunks end at multiples of this, or at the sequence's end.
constexpr uint32_t kChunkTokens = 256;
// Prediction reaches back across chunks, as far as the last multiple of this. That bounds the memory
// of a restore and the work of a save, however long the sequence.
constexpr uint32_t kSegmentTokens = 4096;

constexpr size_t segment_of(size_t position) { return position / kSegmentTokens * kSegmentTokens; }

// A chunk of `count` tokens from position `begin`, of which the first `used` belong to the run.
struct ChunkRange {
    uint32_t begin = 0, count = 0, used = 0;
    float step = 0;    // with a profile; without one, what a head's step is to its typical value, when encoding
    Bytes step_scales; // as in Payload

    float step_factor(size_t row) const {
        for (size_t i = 0; i + 1 < step_scales.size(); i += 2) {
            if (row <= step_scales[i]) {
                return static_cast<float>(step_scales[i + 1]) / 16;
            }
        }
        return 1;
    }
};

struct DeltaReference;

// A coded chunk of `count` tokens from position `begin`, of which the first `used` are wanted.
struct ChunkView {
    uint32_t begin = 0, count = 0, used = 0;
    View payload;
    std::shared_ptr<const DeltaReference> base; // for a delta
};

// The near-duplicate that deltas are coded from. None of its chunks is a delta.
struct DeltaReference {
    Tokens tokens;                 // from position 0 to the chunks' end
    std::vector<ChunkView> chunks; // from the start of a segment
    std::shared_ptr<const void> storage;
};

// Pieces that follow one another, with their payloads read. Throws KVSEQ_ERR_FORMAT.
class Chain {
  public:
    explicit Chain(std::vector<ChunkView> all);

    std::vector<ChunkView> chunks;
    std::vector<Payload> payloads;

    // Cuts it into the stretches that predict from one another.
    std::vector<Chain> runs() const;
    std::vector<ChunkRange> spans() const;
    std::vector<View> sections_at(size_t stage, size_t n_stages) const;
};

} // namespace kvseq::codec
