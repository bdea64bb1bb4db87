// Captures attention's queries from llama.cpp's compute graph, through its evaluation callback.
#pragma once

#include "calibrate/attention.h"
#include "llama/model.h"

namespace kvseq::calibrate {

class QueryTap {
  public:
    // Returns `params` with this object as their callback. The tap must outlive a context that is made with them.
    llama_context_params params_for(llama_context_params params);

    // Evaluates the tokens from `first` on in such a context, and returns what each attention layer was given.
    std::vector<LayerQueries> evaluate(const LlamaContext &context, const Tokens &tokens, size_t first);

  private:
    // A ggml_backend_sched_eval_callback. ggml first asks whether a node is wanted, and calls again once it is
    // computed.
    static bool on_node(ggml_tensor *node, bool is_asking, void *self);

    bool is_awaited_residual(const ggml_tensor *node) const;
    void record_attention(const ggml_tensor *queries, const ggml_tensor *keys, float score_scale);
    void record_residual(const ggml_tensor *node);

    bool is_recording_ = false;
    std::vector<LayerQueries> layers_;
};

} // namespace kvseq::calibrate
