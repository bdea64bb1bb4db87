// Quantizes a chain of chunks, one stage at a time, predicting from exactly what a decoder will have.
#pragma once

#include "base/buffer.h"
#include "codec/common/encode_params.h"
#include "codec/lossy/encoder/projection.h"
#include "codec/lossy/encoder/rate_control.h"
#include "codec/lossy/reconstructor.h"

#include <optional>
#include <vector>

namespace kvseq::codec::lossy {

class LossyEncoder {
  public:
    // The output rows of the reconstructor's layout are read from its KV cache and coded, and its context is the chunks
    // that are stored already. `plan` is for the output rows.
    LossyEncoder(Reconstructor reconstructor, RatePlan plan, const RateRules &rules);

    // Stages must come in order. `context_sections` has one for each chunk of the context, and `model` is null without
    // a profile. A stage can be quantized again once the summary from before it has been put back.
    void quantize_stage(size_t stage, const StageModel *model, const std::vector<View> &context_sections,
                        ReferenceRows reference_rows);
    // Entropy-codes the stage just quantized, and returns a section for each chunk of the output.
    std::vector<Bytes> write_sections() const;

    // Calibration fits its maps to what the decoder will have.
    const Reconstructor &reconstructor() const { return reconstructor_; }
    Summary &summary() { return reconstructor_.summary(); }

  private:
    // The steps of quantize_stage(), in order.
    void prepare_stage(const std::vector<View> &context_sections);
    void predict_batch(const Batch &batch);
    void choose_blends(const Tile &tile, Rows<const float> expected);
    void mark_exact_rows(const Tile &tile);
    void predict_importances(const Tile &tile);
    void compute_joint_residuals(const Batch &batch);
    void choose_steps(size_t chunk);
    void quantize_joint_values();
    void quantize_direct_values();

    // The steps of the last two.
    void compute_direct_residuals(const Batch &batch);
    void quantize_residuals(ValueRange range);
    void choose_roundings(const Tile &tile, ValueRange range);
    void quantize_block(ColumnBlock &block);
    void correct_batch(const Batch &batch, ValueRange range);

    Bytes write_section(size_t chunk) const;

    // These take an output row, numbered as in the layout.
    size_t output_index(size_t row) const { return row - reconstructor_.layout().n_context_rows; }
    Rows<float> targets(size_t row) const;
    Rows<float> values(size_t row) const;
    Rows<int16_t> integers(size_t row) const;

    Reconstructor reconstructor_;
    RateRules rules_;
    RatePlan plan_;

    // The rest are the current stage's.
    std::optional<AxisProjection> projection_;
    // These have an entry for each output row.
    Buffer<float> targets_; // the cache's values, in the space that is coded
    Buffer<float> values_;  // first their prediction across stages, and in the end their reconstruction
    Buffer<int16_t> integers_;
    Bytes is_exact_; // not a vector of bool, since threads write to neighbouring rows
    std::vector<float> importances_;
    std::vector<Rounding> roundings_;
};

} // namespace kvseq::codec::lossy
