// Samples the Fisher information of a model's predictions, by differentiating llama.cpp's own graph.
#pragma once

#include "calibrate/common/sensitivity.h"
#include "calibrate/gradient/backward.h"

namespace kvseq::calibrate {

class FisherSampler {
  public:
    // The documents' states must come from a context with the parameters that params_for_states() makes of these.
    FisherSampler(const LlamaModel &model, const llama_context_params &params, Pool &pool);
    static llama_context_params params_for_states(llama_context_params params);

    // A GradientSampler, which also returns the logits' gradient.
    // Throws KVSEQ_ERR_MODEL if nothing in the graph reads some layer.
    Matrix operator()(const Document &document, const Tokens &tail, uint32_t seed, const GradientSink &sink);

  private:
    Pool &pool_;
    const ModelWeights weights_;
    Tape tape_;
    const LlamaContext context_;
};

} // namespace kvseq::calibrate
