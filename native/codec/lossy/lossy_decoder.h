// Decodes a chain of lossy chunks into a KV cache, one stage at a time.
//
// Frozen: this is part of the stored format.
#pragma once

#include "codec/lossy/reconstructor.h"

#include <vector>

namespace kvseq::codec::lossy {

// These two follow the steps that a decoder shares with an encoder.

// Replaces each row x with mean + basis * x.
void undo_sensitivity_transform(const Reconstructor &reconstructor, const Batch &batch, Rows<float> values);
// Applies RoPE and writes the tile into the cache, and then overwrites those of its rows that were kept exactly.
void write_tile(const Reconstructor &reconstructor, const Tile &tile, Rows<float> vectors);

class LossyDecoder {
  public:
    // The output rows of the reconstructor's layout are written to its KV cache.
    explicit LossyDecoder(Reconstructor reconstructor) : reconstructor_(std::move(reconstructor)) {}

    // Stages must come in order. `sections` has one for each chunk, and `model` is null without a profile.
    // Throws KVSEQ_ERR_FORMAT.
    void decode_stage(size_t stage, const StageModel *model, const std::vector<View> &sections,
                      ReferenceRows reference_rows);

    // It is at the stage just decoded.
    const Reconstructor &reconstructor() const { return reconstructor_; }

  private:
    size_t read_sections(const std::vector<View> &sections);
    void decode_batch(const Batch &batch);

    Reconstructor reconstructor_;
};

} // namespace kvseq::codec::lossy
