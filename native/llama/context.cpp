#include "llama/context.h"

#include "state/state.h"

namespace kvseq {

static_assert(static_cast<int>(RopeScaling::unspecified) == LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED);
static_assert(static_cast<int>(RopeScaling::none) == LLAMA_ROPE_SCALING_TYPE_NONE);
static_assert(static_cast<int>(RopeScaling::linear) == LLAMA_ROPE_SCALING_TYPE_LINEAR);
static_assert(static_cast<int>(RopeScaling::yarn) == LLAMA_ROPE_SCALING_TYPE_YARN);
static_assert(static_cast<int>(RopeScaling::long_rope) == LLAMA_ROPE_SCALING_TYPE_LONGROPE);

llama_context_params to_llama_params(const ContextOptions &options) {
    llama_context_params params = libllama().llama_context_default_params();
    params.n_ctx = options.n_ctx;
    params.type_k = options.type_k;
    params.type_v = options.type_v;
    params.rope_freq_base = options.rope.freq_base;
    params.rope_freq_scale = options.rope.freq_scale;
    params.rope_scaling_type = static_cast<llama_rope_scaling_type>(options.rope.scaling);
    params.yarn_ext_factor = options.rope.yarn_ext_factor;
    params.yarn_attn_factor = options.rope.yarn_attn_factor;
    params.yarn_beta_fast = options.rope.yarn_beta_fast;
    params.yarn_beta_slow = options.rope.yarn_beta_slow;
    params.yarn_orig_ctx = options.rope.yarn_orig_ctx;
    return params;
}

ContextOptions from_llama_params(const llama_context_params &params) {
    ContextOptions options;
    options.n_ctx = params.n_ctx;
    options.type_k = params.type_k;
    options.type_v = params.type_v;
    options.rope.freq_base = params.rope_freq_base;
    options.rope.freq_scale = params.rope_freq_scale;
    options.rope.scaling = static_cast<RopeScaling>(params.rope_scaling_type);
    options.rope.yarn_ext_factor = params.yarn_ext_factor;
    options.rope.yarn_attn_factor = params.yarn_attn_factor;
    options.rope.yarn_beta_fast = params.yarn_beta_fast;
    options.rope.yarn_beta_slow = params.yarn_beta_slow;
    options.rope.yarn_orig_ctx = params.yarn_orig_ctx;
    options.is_causal = params.attention_type != LLAMA_ATTENTION_TYPE_NON_CAUSAL;
    return options;
}

Batch::Batch(llama_context *context) : context_(context), batch_(libllama().llama_batch_ext_init(context)) {
    if (!batch_) {
        throw std::bad_alloc();
    }
}

void Batch::add(int32_t sequence, int32_t token, int32_t position, bool wants_logits) {
    const LlamaApi &llama = libllama();
    last_index_ = llama.llama_batch_ext_add_token(batch_.get(), sequence, token);
    if (last_index_ < 0 || !llama.llama_batch_ext_set_pos(batch_.get(), last_index_, &position) ||
        !llama.llama_batch_ext_set_output_logits(batch_.get(), last_index_, wants_logits)) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp cannot take token ", token, " at position ", position);
    }
}

void Batch::add_zero_hidden_state() {
    const LlamaApi &llama = libllama();
    const std::vector<float> zeros(llama.llama_model_n_embd_out(llama.llama_get_model(context_)));
    // This fails for a drafter that does not read the state, which does no harm.
    llama.llama_batch_ext_set_embd_state(batch_.get(), last_index_, {zeros.data(), 1, zeros.size()});
}

void Batch::evaluate() {
    const int32_t status = libllama().llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_.get());
    if (status != 0) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp failed to evaluate a batch, with status ", status, take_logged_error());
    }
    libllama().llama_synchronize(context_);
}

Buffer<uint8_t> copy_state(llama_context *context, int32_t sequence, llama_state_seq_flags flags) {
    const LlamaApi &llama = libllama();
    Buffer<uint8_t> state(llama.llama_state_seq_get_size_ext(context, sequence, flags));
    if (state.size() == 0 ||
        llama.llama_state_seq_get_data_ext(context, state.data(), state.size(), sequence, flags) != state.size()) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp could not save its state", take_logged_error());
    }
    return state;
}

// Only a whole context's state has those cells. It has the same body as a sequence's, after another head.
Buffer<uint8_t> copy_every_cell(llama_context *context) {
    const Buffer<uint8_t> of_context(libllama().llama_state_get_size(context));
    const size_t n_written = libllama().llama_state_get_data(context, of_context.data(), of_context.size());
    Reader in({of_context.data(), n_written});
    const auto architecture_name_size = in.get<uint32_t>();
    in.take(architecture_name_size);
    const View body = in.rest();

    const Bytes head = state::Head::sequence_buffer(0).after_tokens;
    Buffer<uint8_t> state(head.size() + body.size);
    std::copy(head.begin(), head.end(), state.data());
    std::copy_n(body.data, body.size, state.data() + head.size());
    return state;
}

Buffer<uint8_t> copy_range(llama_context *context, int32_t sequence, size_t first, size_t last) {
    const auto get_range = [&](uint8_t *to, size_t size) {
        return libllama().llama_state_seq_get_range(context, to, size, sequence, static_cast<llama_pos>(first),
                                                    static_cast<llama_pos>(last));
    };
    const size_t size = get_range(nullptr, 0);
    Buffer<uint8_t> state(size);
    if (size == 0 || get_range(state.data(), size) != size) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp could not save its state", take_logged_error());
    }
    return state;
}

bool set_state(llama_context *context, int32_t sequence, View state) {
    clear_sequence(context, sequence);
    if (libllama().llama_state_seq_set_data_ext(context, state.data, state.size, sequence, 0) == state.size) {
        return true;
    }
    clear_sequence(context, sequence); // a failure can leave cells whose data was never written
    return false;
}

void clear_sequence(llama_context *context, int32_t sequence) {
    libllama().llama_memory_seq_rm(libllama().llama_get_memory(context), sequence, -1, -1);
}

int32_t vocabulary_size(const llama_context *context) {
    const LlamaApi &llama = libllama();
    return llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(llama.llama_get_model(context)));
}

bool has_recurrent_state(const llama_model *model) {
    return libllama().llama_model_is_recurrent(model) || libllama().llama_model_is_hybrid(model);
}

} // namespace kvseq
