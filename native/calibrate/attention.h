// How far errors in cached keys and values move an attention layer's output.
//
// For a query q, a head computes weights w[j] = softmax(scale * q . k[j]) and the result r = sum of w[j] * v[j]. The
// output projection W then adds W r to the residual stream. To first order:
//
//     an error e in v[j] moves the stream by   w[j] * W e
//     an error e in k[j] moves the stream by   w[j] * scale * (q . e) * W (v[j] - r)
//
// If the tokens' errors are independent, their squared moves add up to a quadratic form transpose(e) * M * e. M is the
// head's "metric". So forward passes alone give the metrics, up to one factor for each layer: see sensitivity.h.
#pragma once

#include "calibrate/matrix.h"
#include "codec/common/profile.h"
#include "codec/common/rope.h"
#include "model/gguf_file.h"

#include <array>

namespace kvseq::calibrate {

// For each layer, a square matrix for each K head and then each V head. K's are for keys with RoPE undone.
using Metrics = std::vector<std::vector<Matrix>>;

// What one attention layer was given, while a batch of tokens was evaluated.
struct LayerQueries {
    std::vector<Matrix> heads; // for each query head, a row for each token
    float score_scale = 0;     // the factor on q . k, before the softmax
    // The first head of the key in the cache's first cell. It tells which layer of which cache the queries read.
    Bytes first_key;

    // These two stay 0 if the graph does not show the residual stream that follows this attention.
    float residual_variance = 0; // summed over the channels
    size_t model_layer = 0;
};

// Computes the metrics of one cache, a text at a time.
class AttentionReader {
  public:
    // `window` is how many tokens back the cache's layers attend, or 0 for all. `geometry` must outlive the reader.
    AttentionReader(const Path &model, const codec::Geometry &geometry, size_t window, Pool &pool);

    bool has_window() const { return window_ != 0; }

    // Takes the queries of all the model's layers, and returns those that read each layer of `kv`. The queries are of
    // the tokens after the first `n_prefix`. Throws KVSEQ_ERR_MODEL if some layer of the cache has none.
    std::vector<LayerQueries> match_layers(const state::Kv &kv, size_t n_prefix,
                                           std::vector<LayerQueries> candidates) const;

    // Returns the metrics for errors in the first `n_prefix` tokens of `kv`. `queries` come from match_layers().
    Metrics read(const state::Kv &kv, size_t n_prefix, const std::vector<LayerQueries> &queries);

    // Returns how many leading tokens drew so much attention, in the texts read so far, that they must be kept exact.
    uint32_t count_sinks() const;

  private:
    std::vector<Matrix> read_layer(const state::Kv &kv, size_t n_prefix, size_t layer, const LayerQueries &queries);
    void record_sink_effects(size_t layer, const std::vector<double> &effect_by_key);

    // RoPE makes a query's direction, relative to a key, depend on the distance between them. These two return the mean
    // of q * transpose(q) over sampled pairs of a query and a key, with q rotated into the frame of the key before
    // RoPE. One draws distances uniformly, and the other draws pairs in proportion to their `effects`.
    Matrix query_moment_at_random(const Matrix &queries, size_t n_prefix, const codec::Heads &heads) const;
    Matrix query_moment_by_effect(const Matrix &queries, const Matrix &effects, double total_effect,
                                  const codec::Heads &heads) const;

    const codec::Geometry &geometry_;
    const size_t window_;
    Pool &pool_;
    const std::vector<GgufFile> model_files_;
    const codec::Rope rope_;
    const codec::Rope inverse_rope_; // Undoing this one applies RoPE.

    std::vector<std::vector<Matrix>> output_metrics_; // transpose(W) * W, by layer and query head
    // For each layer, the effect of each of the first keys in units of the mean key's, summed over the texts.
    std::vector<std::array<double, codec::kSinkTokens>> sink_effects_;
    size_t n_texts_read_ = 0;
};

} // namespace kvseq::calibrate
