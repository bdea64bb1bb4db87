// kvseq's own forward and backward pass of a dense transformer, for a few tokens after a stored prefix.
//
// A host's llama.cpp may be of any version, or in another process, and gives no gradients. This needs only the model's
// file, and runs on a Pool, so it can pause at any moment. It goes by the tensors that the file has, and not by the
// architecture's name, so the caller must check it against stored KV: see mismatch().
#pragma once

#include "calibrate/automatic/dense_model.h"
#include "calibrate/common/sensitivity.h"

namespace kvseq::calibrate {

class Transformer {
  public:
    // The geometry's pairings must be set. Throws as DenseModel does.
    Transformer(const Path &file, const ModelFacts &facts, codec::Geometry geometry, Pool &pool)
        : geometry_(std::move(geometry)), model_(file, facts, geometry_), pool_(pool) {}

    const DenseModel &model() const { return model_; }

    // In these three, `tail` follows position `n_prefix` of `kv`. Its length is a multiple of kColumnMultiple.

    // Returns a row for each token.
    Matrix logits(const state::Kv &kv, size_t n_prefix, const Tokens &tail) const;
    // As a GradientSampler does.
    void sample_gradient(const state::Kv &kv, const Tokens &tail, uint32_t seed, const GradientSink &sink) const;
    // Computes the tail's KV, which `kv` holds too. Returns the relative error in the layer where that is largest.
    double mismatch(const state::Kv &kv, size_t n_prefix, const Tokens &tail) const;

  private:
    struct Activations;
    class Pass;

    const codec::Geometry geometry_;
    const DenseModel model_;
    Pool &pool_;
};

// The transformer must outlive the result.
std::shared_ptr<TailModel> tails_of(const Transformer &transformer);

} // namespace kvseq::calibrate
