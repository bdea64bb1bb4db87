// Records a forward pass of llama.cpp, through its evaluation callback, so that backward.h can differentiate it.
#pragma once

#include "calibrate/algebra/matrix.h"
#include "llama/model.h"

#include <map>
#include <set>
#include <string>

namespace kvseq::calibrate {

// The nodes of one compute graph that depend on the attention cache, and the values that their derivatives need.
//
// The tensors are llama.cpp's own, and are valid until the context is next used.
class Tape {
  public:
    // Returns `params` with this object as their callback. The tape must outlive a context that is made with them.
    // They must have flash attention on, since no other form of attention is recognized.
    llama_context_params params_for(llama_context_params params);

    // Evaluates the tokens from `first` on in such a context, with logits for each, and forgets any earlier pass.
    void record(const LlamaContext &context, const Tokens &tokens, size_t first);

    // In the order of evaluation. The last is the logits, and there are none if the graph has no attention.
    const std::vector<const ggml_tensor *> &nodes() const { return nodes_; }
    // Returns one of a node's inputs, as the graph named it before ggml copied it to another back end.
    const ggml_tensor *input(const ggml_tensor *node, size_t index) const;
    bool depends_on_cache(const ggml_tensor *tensor) const;
    // Returns the values that a tensor had in the pass. The graph reuses its memory, so only those are kept that
    // is_input_needed() and is_output_needed() name.
    const Matrix &values(const ggml_tensor *tensor) const { return values_.at(tensor); }

  private:
    // A ggml_backend_sched_eval_callback. ggml first asks whether a node is wanted, and calls again once it is
    // computed.
    static bool on_node(ggml_tensor *node, bool is_asking, void *self);

    void before_node(const ggml_tensor *node);
    void after_node(const ggml_tensor *node);
    void keep_values(const ggml_tensor *tensor, const ggml_tensor *as);

    bool is_recording_ = false;
    std::vector<const ggml_tensor *> nodes_;
    std::set<const ggml_tensor *> dependents_; // the owners of memory that depends on the cache
    std::map<const ggml_tensor *, Matrix> values_;
    std::map<std::string, const ggml_tensor *> latest_by_name_;
    std::map<const ggml_tensor *, const ggml_tensor *> originals_; // of the copies between back ends
};

} // namespace kvseq::calibrate
