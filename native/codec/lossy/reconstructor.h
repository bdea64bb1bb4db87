// The arithmetic that turns a chain's quantized residuals into values, and all the state that it needs.
//
// Prediction is closed-loop: the encoder must predict from exactly what the decoder will have. So LossyDecoder and
// LossyEncoder each own a Reconstructor, and call the same steps of it.
//
// Frozen: this is part of the stored format. A change may make it faster, but may not change a bit.
#pragma once

#include "base/buffer.h"
#include "base/rows.h"
#include "base/threads.h"
#include "codec/common/profile.h"
#include "codec/common/rope.h"
#include "codec/common/side_information.h"
#include "codec/lossy/row_layout.h"
#include "codec/lossy/section.h"
#include "codec/lossy/sensitivity_transform.h"
#include "codec/lossy/sequence.h"

#include <functional>
#include <optional>
#include <vector>

namespace kvseq::codec::lossy {

// What one stage hands to the next for each output row: its joint values and then the memory, rounded to 7 bits.
struct Summary {
    Buffer<uint8_t> values;
    std::vector<float> units; // for each row, the value of one unit
    size_t stride = 0;

    Rows<uint8_t> rows() const { return {values.data(), stride}; }
};

// Rows that are rounded to 16-bit integers, as kernels::multiply() takes them.
struct RowsI16 {
    std::vector<int16_t> values;
    std::vector<float> units; // for each row, the value of one unit
    size_t stride = 0;

    Rows<int16_t> rows() { return {values.data(), stride}; }
    void set(size_t row, const float *from, size_t count) {
        units[row] = kernels::quantize_row_i16(from, rows()[row], count);
    }
    // The product that adds the first `n_rows` rows, times all of those weights, to `out`.
    kernels::Product added_to(Rows<float> out, size_t n_rows, const kernels::WeightsI8 &weights);
};

// For each row, the residuals of its reference row as f16, or null. The vector is empty if no chunk is a delta.
using ReferenceRows = std::vector<const uint16_t *>;

// A stage's joint values or its direct ones, which lie in one order in x and in the other in y.
struct ValueRange {
    size_t first_in_x = 0;
    size_t first_in_y = 0;
    size_t width = 0;
};

// Consecutive columns that one thread takes through all rows, and their predictor.
struct ColumnBlock {
    size_t first;
    size_t width;
    SequencePredictor predictor;
};

// A chain is reconstructed one stage at a time, over all its rows, in three steps. Each step is parallel:
//
//   1. by chunk, the sections are entropy-decoded into integers;
//   2. by block of columns, the integers become residuals, through prediction along the sequence;
//   3. by batch of rows, the residuals become values, through prediction from the stage before: first the joint
//      values, and then the direct ones, which may be predicted from those.
//
// In StageModel's terms, the residuals are y and the values are x. Without a profile, the two are the same.
class Reconstructor {
  public:
    // `summary_width` is 0 without a profile. The geometry must fit `kv`. Both, and the pool, must outlive this object.
    Reconstructor(Method method, const Geometry &geometry, size_t summary_width, const state::Kv &kv,
                  const Tokens &tokens, RowLayout layout, Pool &pool);

    // `draft_geometry` is the profile's, and is only read for a draft model's KV. Both must outlive this object.
    void use_side_information(const SideInformation &side_information, const Geometry &draft_geometry);

    // Stages must come in order, since each reads the summary that the one before it wrote.
    // `model` is null without a profile.
    void begin_stage(size_t stage, const StageModel *model, ReferenceRows reference_rows);
    // Inverts the stage's basis, which read_transformed() needs with a profile. A decoder can usually skip that cost.
    void prepare_transform();

    // Step 1. Parses a chunk's section, and leaves its integers in the history. Returns a column from which on they are
    // all zero. Throws KVSEQ_ERR_FORMAT.
    size_t read_section(size_t chunk, View coded);

    // Step 2. Cuts columns [begin, end) into a block for each thread, and calls `body` with each.
    void for_each_column_block(size_t begin, size_t end, const std::function<void(ColumnBlock &)> &body);
    // Predicts the block's residuals in one row, from its reference row if it has one, and else from earlier rows.
    void predict_residuals(size_t chunk, size_t row, ColumnBlock &block, float *out) const;
    // Replaces the integers of the first `n_chunks` chunks with their residuals, in the history.
    void reconstruct_residuals(size_t n_chunks, ColumnBlock &block) const;

    // Step 3, in order. The rows of `values` are the batch's, and lie row_stride() apart.
    void predict_values(const Batch &batch, Rows<float> values) const;
    void blend_expected(const Batch &batch, Rows<const float> expected, Rows<float> values) const;
    void add_joint_residuals(const Batch &batch, Rows<float> values) const;
    void add_tile_means(const Batch &batch, ValueRange range, Rows<float> values) const; // once for each range
    void write_summary(const Batch &batch, Rows<const float> values);
    void add_direct_prediction(const Batch &batch, Rows<float> values) const;
    void add_direct_residuals(const Batch &batch, Rows<float> values) const;

    // Reads a batch of any state that the geometry fits, in the space that is coded. It overwrites Scratch::values.
    void read_transformed(const state::Kv &kv, const Batch &batch, Rows<float> out) const;

    // Buffers that belong to the calling thread, each with room for a batch. Any step may overwrite
    // Scratch::temporary and scratch_i16().
    enum class Scratch : uint8_t { values, temporary, expected };
    Rows<float> scratch(Scratch which) const;
    RowsI16 &scratch_i16() const;

    // What holds for the whole chain.
    Method method() const { return method_; }
    const state::Kv &kv() const { return kv_; }
    const state::Kv *expected_kv() const { return expected_kv_; } // null unless that is the side information
    Pool &pool() const { return pool_; }
    const RowLayout &layout() const { return layout_; }
    const TokenMatches &matches() const { return matches_; }
    const Rope &rope() const { return rope_; } // of the output's positions
    // The most values that a row can have at any stage, without the memory and with it.
    size_t max_width() const { return geometry_.max_stage_width(); }
    size_t max_row_stride() const { return max_width() + summary_.stride; }

    // What holds for the current stage.
    const Slice &slice() const { return slice_; }
    size_t width() const { return width_; }
    size_t joint_width() const { return model_ ? model_->joint_width() : 0; }
    size_t direct_width() const { return width_ - joint_width(); }
    ValueRange joint() const { return {direct_width(), 0, joint_width()}; }
    ValueRange direct() const { return {0, joint_width(), direct_width()}; }
    size_t row_stride() const { return direct_width() + summary_.stride; }
    const StageModel *model() const { return model_; }
    const std::vector<Batch> &batches() const { return batches_; }
    Section &section(size_t chunk) { return sections_[chunk]; }
    const Section &section(size_t chunk) const { return sections_[chunk]; }
    // The step of each column in a chunk, before the rows' step scales.
    std::vector<float> steps_of(size_t chunk) const;
    // The factor on the step of a row, which counts from its chunk's start.
    float step_scale(size_t chunk, size_t row) const;
    // The factor on a tile's mean in one of its rows. A finely quantized row has less error to correct.
    float tile_mean_share(const Tile &tile, size_t row) const;
    bool has_reference_rows() const { return !reference_rows_.empty(); }
    const uint16_t *reference_row(size_t row) const { return has_reference_rows() ? reference_rows_[row] : nullptr; }
    // Every row's residuals as f16, once step 2 has passed the row. Before that, it holds the row's integers.
    Rows<uint16_t> history() const { return {history_.data(), width_}; }
    Summary &summary() { return summary_; }
    const Summary &summary() const { return summary_; }

  private:
    void load_taps();
    void add_draft_prediction(const Batch &batch, Rows<float> joint) const;
    kernels::ProductI7 summary_product(const Batch &batch) const;
    void add_tile_mean(const Tile &tile, ValueRange range, Rows<float> values) const;

    Method method_;
    const Geometry &geometry_;
    const state::Kv &kv_;
    Pool &pool_;
    RowLayout layout_;
    TokenMatches matches_;
    Rope rope_;

    const state::Kv *expected_kv_ = nullptr;
    const state::Kv *draft_kv_ = nullptr;
    const Geometry *draft_geometry_ = nullptr;
    std::optional<Rope> draft_rope_;

    Summary summary_;
    Buffer<uint16_t> history_;
    Buffer<float> token_means_;
    std::vector<Batch> batches_;
    size_t max_batch_rows_ = 0;

    size_t stage_ = 0;
    Slice slice_;
    size_t width_ = 0;
    const StageModel *model_ = nullptr;
    std::vector<float> taps_; // kMatchKinds * kTaps rows of `width_`
    std::optional<SensitivityTransform> transform_;
    std::vector<Section> sections_; // one for each chunk
    ReferenceRows reference_rows_;
};

} // namespace kvseq::codec::lossy
