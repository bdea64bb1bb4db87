// Decodes a chain of lossy chunks into a KV cache, one stage at a time.
//
// Frozen: this is part of the stored format.
#pragma once

#include "codec/lossy/reconstructor.h"

#include <vector>

namespace kvseq::codec::lossy {

class LossyDecoder {
  public:
    // The output rows of the reconstructor's layout are written to its KV cache.
    explicit LossyDecoder(Reconstructor reconstructor) : reconstructor_(std::move(reconstructor)) {}

    // Stages must come in order. `sections` has one for each chunk, and `model` is null without a profile.
    // Throws KVSEQ_ERR_FORMAT.
    void decode_stage(size_t stage, const StageModel *model, const std::vector<View> &sections,
                      ReferenceRows reference_rows);

    // Every row's residuals at the stage just decoded, as f16.
    Rows<const uint16_t> residuals() const { return reconstructor_.history(); }

  private:
    size_t read_sections(const std::vector<View> &sections);
    void decode_batch(const Batch &batch);
    void undo_sensitivity_transform(const Batch &batch, Rows<float> values) const;
    void write_tile(const Tile &tile, Rows<float> vectors) const;

    Reconstructor reconstructor_;
};

} // namespace kvseq::codec::lossy
