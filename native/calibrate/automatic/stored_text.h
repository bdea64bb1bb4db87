// Reads a sample's tokens and KV from the store.
#pragma once

#include "cache/raw_chunk.h"
#include "cache/resources.h"
#include "calibrate/automatic/sample.h"
#include "calibrate/common/document.h"
#include "engine/engine.h"

namespace kvseq::calibrate {

// It borrows its arguments. All of it throws KVSEQ_ERR_CANCELLED if a chunk has gone since the sample was chosen.
class StoredText {
  public:
    // `passage` is any of the sample's, from which this learns the cache's shape.
    StoredText(CacheResources &resources, const Passage &passage, Pool &pool);

    // Its geometry has the pairings set.
    const RawChunk::Description &description() const { return description_; }

    struct Excerpt {
        Tokens tokens;      // from position 0 to the range's end
        state::Built state; // holds at least the range
    };
    // Reads any range of the path that leads to a chunk.
    Excerpt read(const Digest &chunk, Range range) const;

    std::vector<Document> read_documents(const std::vector<DocumentPlan> &plans, uint32_t n_prefix) const;

  private:
    Document read_document(const DocumentPlan &plan, uint32_t n_prefix) const;

    CacheResources &resources_;
    Pool &pool_;
    RawChunk::Description description_;
    state::Layout layout_;
};

} // namespace kvseq::calibrate
