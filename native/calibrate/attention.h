// What attention reads. An error in a key or a value moves the layer's output by an amount that follows
// in closed form from the queries, the attention weights and the output projection. So forward passes
// alone give each head's metric, up to one factor for each layer: see sensitivity.h.
#pragma once

#include "calibrate/query_tap.h"
#include "codec/common/rope.h"
#include "model/facts.h"
#include "model/gguf_file.h"

namespace kvseq::calibrate {

// By layer, a square matrix for each K head and then each V head. K's are in the frame with RoPE undone.
using Metrics = std::vector<std::vector<Matrix>>;

class AttentionReader {
  public:
    // `window` is how far back these layers see, or 0 for all the way.
    AttentionReader(const Path &model, const codec::Geometry &geometry, size_t window, Pool &pool);

    bool has_window() const { return window_ != 0; }

    // The metrics of the first `n_prefix` tokens of `kv`, as the rest, whose `queries` these are, read them.
    // It leaves in `queries` one layer for each of the cache's.
    Metrics read(const state::Kv &kv, size_t n_prefix, std::vector<QueryTap::Layer> &queries);

    // How many leading tokens drew so much attention, in the texts read so far, that they must be exact.
    uint32_t count_sinks() const;

  private:
    std::vector<Matrix> read_layer(const state::Kv &kv, size_t n_prefix, size_t layer, const QueryTap::Layer &queries);
    // The mean outer product of queries, as keys see them: keys at random, or in proportion to `effects`.
    Matrix seen_at_random(const Matrix &queries, size_t n_prefix, const codec::Heads &heads) const;
    Matrix seen_by_effect(const Matrix &queries, const Matrix &effects, double total, const codec::Heads &heads) const;

    const codec::Geometry &geometry_;
    const size_t window_;
    Pool &pool_;
    std::vector<GgufFile> files_;
    const codec::Rope back_, forward_;
    Metrics outputs_;                          // by layer and query head: transpose(Wo) * Wo
    std::vector<std::array<double, 4>> early_; // by layer: the first tokens' effects, in units of the mean token's
    size_t n_read_ = 0;
};

} // namespace kvseq::calibrate
