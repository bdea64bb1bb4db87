// What attention reads. An error in a key or a value moves the layer's output by an amount that follows
// in closed form from the queries, the attention weights and the output projection. So forward passes
// alone give each head's metric, up to one factor for each layer: see sensitivity.h.
#pragma once

#include "calibrate/matrix.h"
#include "codec/rope.h"
#include "host/model.h"
#include "host/runner.h"

namespace kvseq::calibrate {

// By layer, a square matrix for each K head and then each V head. K's are in the frame with RoPE undone.
using Metrics = std::vector<std::vector<Matrix>>;

// Collects the queries of a context made with params_for().
class QueryTap {
  public:
    llama_context_params params_for(llama_context_params params);

    // Evaluates tokens[first, last), and returns what each layer's attention was given.
    struct Layer {
        std::vector<Matrix> heads; // tokens by channels
        float scale = 0;           // of the scores
        float spread = 0;          // the typical squared distance of the residual stream from its mean
    };
    std::vector<Layer> evaluate(const host::Runner &runner, const Tokens &tokens, size_t first);

  private:
    static bool observe(ggml_tensor *node, bool ask, void *self);

    bool listening_ = false;
    std::vector<Layer> layers_;
};

class AttentionReader {
  public:
    AttentionReader(const Path &model, const host::ModelFacts &facts, const codec::Geometry &geometry, Pool &pool);

    // The metrics of the first `n_prefix` tokens of `kv`, as the rest, whose `queries` these are, read them.
    Metrics read(const state::Kv &kv, size_t n_prefix, const std::vector<QueryTap::Layer> &queries);

    // How many leading tokens drew so much attention, in the texts read so far, that they must be exact.
    uint32_t count_sinks() const;

  private:
    std::vector<Matrix> read_layer(const state::Kv &kv, size_t n_prefix, size_t layer, const QueryTap::Layer &queries);
    // The mean outer product of queries, as keys see them: keys at random, or in proportion to `effects`.
    Matrix seen_at_random(const Matrix &queries, size_t n_prefix, codec::Pairing pairing) const;
    Matrix seen_by_effect(const Matrix &queries, const Matrix &effects, double total, codec::Pairing pairing) const;

    const codec::Geometry &geometry_;
    Pool &pool_;
    const size_t n_query_heads_;
    const codec::Rope back_, forward_;
    Metrics outputs_;                          // by layer and query head: transpose(Wo) * Wo
    std::vector<std::array<double, 4>> early_; // by layer: the first tokens' effects, in units of the mean token's
    size_t n_read_ = 0;
};

} // namespace kvseq::calibrate
