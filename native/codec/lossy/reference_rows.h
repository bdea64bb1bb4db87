// Reference rows, which deltas are predicted from.
//
// After a short edit, a prompt's KV is nearly that of the prompt that it was edited from. So a row whose counterpart is
// stored there takes the counterpart's residuals as its prediction, and mostly needs nothing more.
//
// Frozen: this is part of the stored format.
#pragma once

#include "codec/common/chunk.h"
#include "codec/lossy/coding_model.h"
#include "codec/lossy/lossy_decoder.h"

#include <memory>
#include <vector>

namespace kvseq::codec::lossy {

// Finds the reference row of each row of a chain, and decodes the references in step with the chain. It only takes
// them as far as their residuals, which needs no matrix products.
class ReferenceDecoder {
  public:
    // `header` is any of the chain's payloads: only chunks that are coded like it can serve as references.
    // All arguments must outlive this object.
    ReferenceDecoder(const CodingModel &model, const Payload &header, const state::Kv &kv, const Tokens &tokens,
                     Pool &pool)
        : model_(model), header_(header), kv_(kv), tokens_(tokens), pool_(pool) {}

    // Each of the chain's chunks must be added, in order. `base` is null unless the chunk is a delta.
    void add_chunk(const ChunkRange &chunk, const DeltaReference *base, int32_t shift);
    // Adds chunks that are coded already. Throws KVSEQ_ERR_FORMAT unless each has the base that its payload names.
    void add_chunks(const Chain &chain);

    // Decodes the next stage of the references. The rows are valid until the next call.
    ReferenceRows decode_stage(size_t stage);

  private:
    // One of the independent chains of a base.
    struct Source {
        const DeltaReference *base = nullptr;
        Chain chain;
        std::unique_ptr<LossyDecoder> decoder; // null until some row has its reference row here
    };
    // Where a reference row is. There is no decoder for a row that has none.
    struct Location {
        const LossyDecoder *decoder = nullptr;
        size_t row = 0;
    };

    void add_sources(const DeltaReference &base);
    Location locate(const DeltaReference &base, size_t base_position);

    const CodingModel &model_;
    const Payload &header_;
    const state::Kv &kv_;
    const Tokens &tokens_;
    Pool &pool_;
    std::vector<Source> sources_;
    std::vector<Location> locations_; // one for each row of the chain
};

} // namespace kvseq::codec::lossy
