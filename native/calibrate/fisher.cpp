#include "calibrate/fisher.h"

#include "calibrate/context_trial.h"

#include <utility>

namespace kvseq::calibrate {
namespace {

// The graph does not say where a cache's tensor lies in the state, so they are matched by their last row of the prefix.
// The prefix was restored into an empty cache, which puts each position in the cell of that number.
bool is_same_tensor(const ggml_tensor *cache, const state::Kv &kv, size_t tensor) {
    const size_t row_bytes = kv.shape.tensors[tensor].row_bytes;
    const size_t last = kv.n_tokens - 1;
    if (cache->nb[1] != row_bytes || static_cast<size_t>(cache->ne[1]) <= last) {
        return false;
    }
    Bytes in_state(row_bytes);
    Bytes in_graph(row_bytes);
    kv.read(kv.all_of(tensor), last, /*count=*/1, in_state.data(), /*stride=*/0);
    libllama().ggml_backend_tensor_get(cache, in_graph.data(), last * row_bytes, row_bytes);
    return in_state == in_graph;
}

// Pairs each layer's K with its V as their gradients arrive, and hands the layer on.
class LayerCollector {
  public:
    LayerCollector(const state::Kv &kv, const GradientSink &sink)
        : kv_(kv), sink_(sink), gradients_(kv.shape.tensors.size()) {
        for (const state::TensorShape &tensor : kv.shape.tensors) {
            is_pending_.push_back(tensor.row_bytes != 0);
        }
    }

    // A tensor of another cache is ignored.
    void add(const ggml_tensor *cache, const Matrix &gradient) {
        for (size_t tensor = is_pending_.size(); tensor-- > 0;) {
            if (is_pending_[tensor] && is_same_tensor(cache, kv_, tensor)) {
                is_pending_[tensor] = false;
                gradients_[tensor] = gradient.row_range(0, kv_.n_tokens);
                hand_on_if_complete(tensor % kv_.shape.n_layers());
                return;
            }
        }
    }

    void require_complete() const {
        for (size_t tensor = 0; tensor < is_pending_.size(); ++tensor) {
            if (is_pending_[tensor]) {
                fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its graph does not show what reads layer ",
                     tensor % kv_.shape.n_layers(), " of its cache");
            }
        }
    }

  private:
    void hand_on_if_complete(size_t layer) {
        const size_t values = kv_.shape.n_layers() + layer;
        if (!is_pending_[layer] && !is_pending_[values]) {
            sink_(layer, side_by_side(std::exchange(gradients_[layer], {}), std::exchange(gradients_[values], {})));
        }
    }

    const state::Kv &kv_;
    const GradientSink &sink_;
    std::vector<Matrix> gradients_; // by tensor, until the layer is complete
    std::vector<bool> is_pending_;
};

} // namespace

FisherSampler::FisherSampler(const LlamaModel &model, const llama_context_params &params, Pool &pool)
    : pool_(pool), weights_(model.options().path), context_(model, tape_.params_for(params_for_states(params))) {}

llama_context_params FisherSampler::params_for_states(llama_context_params params) {
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED; // Each layer's attention is then one node of the graph.
    params.type_k = GGML_TYPE_F16;                          // A quantized cache would be rotated.
    params.type_v = GGML_TYPE_F16;
    return params;
}

Matrix FisherSampler::operator()(const Document &document, const Tokens &tail, uint32_t seed,
                                 const GradientSink &sink) {
    const size_t n_prefix = document.kv.n_tokens;
    Tokens tokens = prefix_of(document.tokens, n_prefix);
    tokens.insert(tokens.end(), tail.begin(), tail.end());
    context_.clear();
    restore_state(context_, document.state->view());
    document.state->release();
    tape_.record(context_, tokens, n_prefix);

    LayerCollector layers(document.kv, sink);
    Matrix logit_gradient =
        sample_logit_gradient(last_logits(context_, tail.size()), vocabulary_size(context_.get()), seed, pool_);
    backward(tape_, weights_, logit_gradient, pool_,
             [&](const ggml_tensor *cache, const Matrix &gradient) { layers.add(cache, gradient); });
    layers.require_complete();
    return logit_gradient;
}

} // namespace kvseq::calibrate
