// The quantizing side of the closed loop.
#pragma once

#include "codec/lossy_v1/decoder.h"

namespace kvseq::codec {

class RunEncoder : public Run {
  public:
    // The wanted spans are the new ones. Positions before `n_exact` are kept as they are.
    RunEncoder(const Geometry &geometry, size_t summary_width, const state::Kv &kv, const Tokens &tokens,
               std::vector<ChunkRange> spans, size_t first_new, size_t n_exact, Pool &pool);

    // Keeps these too: a flag for each new position.
    void keep_exactly(const Bytes &flags);

    // Quantizes a stage. `earlier` has the sections of the spans that are already stored.
    void quantize(size_t stage, const StageModel *model, const std::vector<View> &earlier);
    // The sections of the new spans, for the stage just quantized.
    std::vector<Bytes> write_sections();

    // Calibration reads it, and puts it back to try a stage twice.
    Summary &summary() { return summary_; }

  private:
    // Leaves the band's targets and predictions in their buffers, and its unquantized residuals in the history.
    void analyse(const Band &band, const kernels::WeightsI8 &to_axes);
    void find_exact_rows(const Tile &tile);
    void choose_blends(const Tile &tile, Rows<const float> expected);
    void choose_thresholds(const Tile &tile);
    void choose_steps(size_t span);
    void quantize_columns(size_t column, size_t count, SequenceWalker &walker);
    void settle(const Tile &tile);

    // These take a new row, counted from the run's start.
    Rows<float> targets(size_t row) const { return {&targets_[(row - wanted_row_) * width_], width_}; }
    Rows<float> predictions(size_t row) const {
        return {&predictions_[(row - wanted_row_) * tile_stride()], tile_stride()};
    }
    int16_t *integers(size_t row) const { return &integers_[(row - wanted_row_) * width_]; }

    Buffer<float> targets_, predictions_;
    Buffer<int16_t> integers_;
    Bytes is_kept_, is_exact_;      // by row: in every stage, and in this one
    std::vector<float> thresholds_; // by row
};

} // namespace kvseq::codec
