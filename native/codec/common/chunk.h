// Chunks, the unit in which a sequence's KV is coded and stored, and chains of them.
#pragma once

#include "base/bytes.h"
#include "codec/common/payload.h"

#include <memory>
#include <vector>

namespace kvseq::codec {

// A chunk never crosses a multiple of this many positions.
constexpr uint32_t kChunkTokens = 256;
// Prediction reaches back across chunks, as far as the last multiple of this. That bounds the memory
// of a restore and the work of a save, however long the sequence.
constexpr uint32_t kSegmentTokens = 4096;

// The first position of the segment that holds `position`.
constexpr size_t segment_of(size_t position) { return position / kSegmentTokens * kSegmentTokens; }

// Where a chunk lies, and how finely it is quantized.
struct ChunkRange {
    uint32_t begin = 0; // the first position
    uint32_t count = 0; // rows that are coded
    uint32_t used = 0;  // rows that the sequence shares, which is fewer if it forks inside the chunk
    // With a profile this is the quantizer's step. Without one, only an encoder sets it: to the ratio of a head's step
    // to the head's typical value.
    float step = 0;
    Bytes step_scales; // as in Payload

    uint32_t used_end() const { return begin + used; }

    // The factor on the step of a row, which counts from the chunk's start.
    float step_scale(size_t row) const {
        for (size_t pair = 0; pair + 1 < step_scales.size(); pair += 2) {
            const uint8_t last_row = step_scales[pair];
            if (row <= last_row) {
                return static_cast<float>(step_scales[pair + 1]) / kFullStepScale;
            }
        }
        return 1;
    }
};

// Cuts positions [begin, end) at the multiples of kChunkTokens, and at the rising positions `cuts`. The ranges have no
// step yet.
std::vector<ChunkRange> cut_into_chunks(uint32_t begin, uint32_t end, const std::vector<uint32_t> &cuts = {});

struct DeltaReference;

// A coded chunk whose bytes belong to someone else. The first three fields are those of ChunkRange.
struct ChunkView {
    uint32_t begin = 0;
    uint32_t count = 0;
    uint32_t used = 0;
    View payload;
    std::shared_ptr<const DeltaReference> base; // null unless the chunk is a delta
    bool is_independent = false;                // if true, it was predicted from none of the chunks before it

    uint32_t used_end() const { return begin + used; }
};

// A coded chunk that owns its bytes.
struct EncodedChunk {
    uint32_t begin = 0;
    uint32_t count = 0;
    Bytes payload;

    ChunkView view() const { return {begin, count, count, payload}; }
};

// Writes a chunk from a payload that has no sections yet, and its sections.
EncodedChunk assemble_chunk(const ChunkRange &range, Payload header, const std::vector<Bytes> &sections);

// The size of all the chunks' payloads.
uint64_t payload_bytes(const std::vector<EncodedChunk> &chunks);

// The stored near-duplicate that a delta is predicted from. None of its own chunks is a delta.
struct DeltaReference {
    Tokens tokens;                       // from position 0 to the chunks' end
    std::vector<ChunkView> chunks;       // from the start of a segment
    std::shared_ptr<const void> storage; // what the chunks point into
};

// Whether a delta may predict `position` from the reference's row at `position + shift`: the last few tokens up to
// both positions are equal. Decoders apply this test too, so the stored format fixes it.
bool has_reference_row(const Tokens &tokens, size_t position, const Tokens &reference_tokens, int32_t shift);

// Consecutive chunks, with their payloads parsed.
class Chain {
  public:
    Chain() = default;
    // Throws KVSEQ_ERR_FORMAT unless each chunk starts where the one before it ends, and every payload parses.
    explicit Chain(std::vector<ChunkView> consecutive);

    // Cuts the chain wherever prediction starts afresh: at each segment, at an independent chunk, and where the method
    // or its basis changes.
    std::vector<Chain> independent_chains() const;
    std::vector<ChunkRange> ranges() const;
    // Each chunk's section for one stage. Throws KVSEQ_ERR_FORMAT unless every chunk has `n_stages` sections.
    std::vector<View> sections_at(size_t stage, size_t n_stages) const;

    std::vector<ChunkView> chunks;
    std::vector<Payload> payloads; // one for each chunk
};

// Throws KVSEQ_ERR_FORMAT, saying that a chunk does not fit the state or profile, unless `fits` is true.
void require_chunk_shape(bool fits);

} // namespace kvseq::codec
