// Samples the Fisher information of a model's predictions with respect to its cache.
//
// A small error e in the cache costs a KL divergence of e^T F e / 2, where F is that Fisher information. One backward
// pass gives a random gradient g for which the mean of g g^T is F. So the mean of (g . e)^2 / 2 is the KL.
#pragma once

#include "calibrate/document.h"
#include "calibrate/gradient/backward.h"

namespace kvseq::calibrate {

class FisherSampler {
  public:
    // Takes a layer, and its gradient. That has a row for each of the prefix's tokens: its K, and then its V.
    using Sink = std::function<void(size_t layer, Matrix gradient)>;

    // The documents' states must come from a context with the parameters that params_for_states() makes of these.
    FisherSampler(const LlamaModel &model, const llama_context_params &params, Pool &pool);
    static llama_context_params params_for_states(llama_context_params params);

    // Evaluates `tail` after the document's prefix, and samples the Fisher information of all the tail's predictions
    // together. `sink` gets each layer of `document.kv`. Returns the logits' gradient that those came from.
    // Throws KVSEQ_ERR_MODEL if nothing in the graph reads some layer.
    Matrix sample(const Document &document, const Tokens &tail, uint32_t seed, const Sink &sink);

  private:
    Matrix sample_logit_gradient(size_t n_tokens, uint32_t seed) const;

    Pool &pool_;
    const ModelWeights weights_;
    Tape tape_;
    const LlamaContext context_;
};

} // namespace kvseq::calibrate
