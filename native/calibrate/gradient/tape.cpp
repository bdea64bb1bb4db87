#include "calibrate/gradient/tape.h"

#include "calibrate/gradient/tensors.h"

namespace kvseq::calibrate {
namespace {

// Whether the derivative of a node reads the values of that input.
bool is_input_needed(const Tape &tape, const ggml_tensor *node, size_t index) {
    switch (node->op) {
    case GGML_OP_RMS_NORM:
    case GGML_OP_NORM:
    case GGML_OP_UNARY:
    case GGML_OP_SQR:
    case GGML_OP_GLU:
        return true;
    case GGML_OP_MUL: // Each factor is the derivative with respect to the other.
        return tape.depends_on_cache(tape.input(node, 1 - index));
    case GGML_OP_ROPE:
        return index == 0;
    case GGML_OP_GET_ROWS:
    case GGML_OP_SET_ROWS:
        return index == 1;
    case GGML_OP_MUL_MAT_ID:
        return index == 2;
    case GGML_OP_FLASH_ATTN_EXT: // K and V stay in the cache.
        return index != kAttentionKeys && index != kAttentionValues;
    default:
        return false;
    }
}

bool is_output_needed(const ggml_tensor *node) { return node->op == GGML_OP_ROPE; }

} // namespace

llama_context_params Tape::params_for(llama_context_params params) {
    params.cb_eval = on_node;
    params.cb_eval_user_data = this;
    params.n_ubatch = params.n_batch; // so that a batch is one graph
    return params;
}

void Tape::record(const LlamaContext &context, const Tokens &tokens, size_t first) {
    *this = Tape();
    is_recording_ = true;
    context.evaluate(tokens, first, tokens.size(), /*logits_from=*/first);
    is_recording_ = false;
}

const ggml_tensor *Tape::input(const ggml_tensor *node, size_t index) const {
    const auto original = originals_.find(node->src[index]);
    return original == originals_.end() ? node->src[index] : original->second;
}

bool Tape::depends_on_cache(const ggml_tensor *tensor) const {
    return tensor && dependents_.count(owner_of(tensor)) > 0;
}

// Asking for every node makes ggml compute them one at a time, so a node's inputs are ready when it is asked about.
bool Tape::on_node(ggml_tensor *node, bool is_asking, void *self) {
    Tape &tape = *static_cast<Tape *>(self);
    if (!tape.is_recording_) {
        return false;
    }
    if (is_asking) {
        tape.before_node(node);
    } else {
        tape.after_node(node);
    }
    return true;
}

void Tape::before_node(const ggml_tensor *node) {
    bool is_dependent = node->op == GGML_OP_FLASH_ATTN_EXT;
    for (size_t i = 0; i < GGML_MAX_SRC; ++i) {
        const ggml_tensor *source = node->src[i];
        if (source && original_name(source) != source->name) {
            const auto original = latest_by_name_.find(original_name(source));
            originals_.emplace(source, original == latest_by_name_.end() ? source : original->second);
        }
        is_dependent = is_dependent || depends_on_cache(input(node, i));
    }
    latest_by_name_[node->name] = node;

    // Every write to a cache is kept, since that is where the cache's gradient is complete.
    if (!is_dependent && node->op != GGML_OP_SET_ROWS) {
        return;
    }
    nodes_.push_back(node);
    dependents_.insert(owner_of(node));
    for (size_t i = 0; i < GGML_MAX_SRC; ++i) {
        if (node->src[i] && is_input_needed(*this, node, i)) {
            keep_values(node->src[i], input(node, i));
        }
    }
}

void Tape::after_node(const ggml_tensor *node) {
    if (!nodes_.empty() && nodes_.back() == node && is_output_needed(node)) {
        keep_values(node, node);
    }
}

void Tape::keep_values(const ggml_tensor *tensor, const ggml_tensor *as) {
    if (values_.count(as) == 0) {
        values_.emplace(as, read_tensor(tensor));
    }
}

} // namespace kvseq::calibrate
