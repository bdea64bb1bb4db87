// The lossy codec's closed loop, over a run of chunks that predict from one another.
//
// A run goes one stage at a time, over all its tokens, in three parallel steps: entropy decoding, by
// chunk; prediction along the sequence, by axis; and the matrix products, by tile. This class is the
// decoder, and RunEncoder extends it, so that both reconstruct through the same code.
#pragma once

#include "base/buffer.h"
#include "codec/common/chunk.h"
#include "codec/common/side_information.h"
#include "codec/lossy_v1/section.h"
#include "codec/lossy_v1/sensitivity_transform.h"
#include "codec/lossy_v1/sequence.h"

#include <optional>

namespace kvseq::codec {

// What one stage hands to the next, for each token: its reconstruction and the memory.
struct Summary {
    Buffer<uint8_t> values;
    std::vector<float> units;
    size_t stride = 0;

    Rows<uint8_t> rows() const { return {values.data(), stride}; }
};

// Rows as 16-bit integers, for multiply().
struct FixedRows {
    std::vector<int16_t> values;
    std::vector<float> units;
    size_t stride = 0;

    Rows<int16_t> rows() { return {values.data(), stride}; }
    void set(size_t row, const float *from, size_t count) {
        units[row] = kernels::quantize_row_i16(from, rows()[row], count);
    }
};

class Run {
  public:
    // Spans before `first_wanted` only serve as history, which takes no matrix products.
    // `summary_width` is 0 without a profile.
    Run(const Geometry &geometry, size_t summary_width, const state::Kv &kv, const Tokens &tokens,
        std::vector<ChunkRange> spans, size_t first_wanted, Pool &pool);

    // `draft` is the profile's geometry of the draft model, for a hint of that kind. Both must outlive the run.
    void use_side_information(const SideInformation &side_information, const Geometry &draft);
    // For the next stage: each row's twin, or null. See twins.h.
    void use_twins(std::vector<const uint16_t *> twins) { twins_ = std::move(twins); }

    // Stages must come in order. `coded` has each span's section, and `model` is null without a profile.
    void decode(size_t stage, const StageModel *model, const std::vector<View> &coded);

    const Links &links() const { return links_; }
    Rows<uint16_t> history() const { return {history_.data(), width_}; }

  protected:
    struct Tile {
        size_t span, index; // the index counts from the span's start
        size_t row, count;
    };
    // Tiles that are multiplied together: one, which fits a CPU's cache, or enough to occupy a device.
    struct Band {
        size_t row, count;
        std::vector<Tile> tiles;
    };

    void begin_stage(size_t stage, const StageModel *model);
    size_t first_row(size_t span) const { return spans_[span].begin - begin_; }
    // Leaves the span's integers in the history, and returns how many columns are not all zero.
    size_t read_span(size_t span, View coded);
    std::vector<float> steps_of(size_t span) const;
    // Cuts columns [0, width) into shares for the threads, and calls walk(first column, count, walker).
    void each_share(size_t width, const std::function<void(size_t, size_t, SequenceWalker &)> &walk);
    void predict_row(size_t span, size_t row, size_t column, size_t count, SequenceWalker &walker, float *out) const;
    // Turns the integers of the first `n_spans` spans into reconstructions, in place.
    void follow(size_t n_spans, size_t column, size_t count, SequenceWalker &walker) const;

    // Rows of `out` have room for a summary. These are the steps that reconstruct a band, in order.
    void predict(const Band &band, Rows<float> out) const;
    // Reads the band of a state of this shape into the space that is coded. It may overwrite scratch(0).
    void read_weighed(const state::Kv &kv, const Band &band, Rows<float> out) const;
    void blend(const Tile &tile, Rows<const float> expected, Rows<float> out) const;
    void add_residuals(const Band &band, Rows<float> out) const;
    void add_mean_and_summarize(const Tile &tile, Rows<float> out);

    Rows<const float> taps() const { return {taps_.data(), width_}; }
    size_t tile_stride() const { return std::max(summary_.stride, width_); }
    // Buffers of a band's size, which belong to this thread. There are three of floats.
    Rows<float> scratch(size_t which) const;
    FixedRows &fixed_scratch() const;

    const Geometry &geometry_;
    const state::Kv &kv_;
    Pool &pool_;
    const std::vector<ChunkRange> spans_;
    const size_t first_wanted_;
    const size_t begin_, n_rows_, wanted_row_; // the run's first position, its length, and its first wanted row
    const Links links_;
    const Rope rope_;
    std::vector<Tile> tiles_; // of the wanted spans
    std::vector<Band> bands_; // the same
    Summary summary_;         // of the wanted rows

    Slice slice_;
    size_t width_ = 0;
    const StageModel *model_ = nullptr;
    std::vector<Section> sections_;
    std::optional<Weighing> weighing_; // made only where something is read
    const state::Kv *expected_ = nullptr;
    std::vector<const uint16_t *> twins_;

  private:
    void group_tiles(size_t most_rows);
    void unweigh(const Band &band, Rows<float> values) const;
    void write_tile(const Tile &tile, Rows<float> values) const;

    Buffer<uint16_t> history_;
    Buffer<float> slots_;
    std::vector<float> taps_;
    const state::Kv *draft_ = nullptr;
    const Geometry *draft_geometry_ = nullptr;
    std::optional<Rope> draft_rope_;
    size_t stage_ = 0, band_rows_ = 0;
};

} // namespace kvseq::codec
