// Listens in on llama.cpp's graph for what attention is given.
#pragma once

#include "calibrate/matrix.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// Collects the queries of a context made with params_for().
class QueryTap {
  public:
    llama_context_params params_for(llama_context_params params);

    // Evaluates tokens[first, last), and returns what each layer's attention was given.
    struct Layer {
        std::vector<Matrix> heads; // tokens by channels
        float scale = 0;           // of the scores
        float spread = 0;          // the typical squared distance of the residual stream from its mean
        size_t index = 0;          // among the model's layers
        Bytes first_key;           // the first head in the cache's first cell, which tells whose keys it reads
    };
    std::vector<Layer> evaluate(const LlamaContext &runner, const Tokens &tokens, size_t first);

  private:
    static bool observe(ggml_tensor *node, bool ask, void *self);

    bool listening_ = false;
    std::vector<Layer> layers_;
};

} // namespace kvseq::calibrate
