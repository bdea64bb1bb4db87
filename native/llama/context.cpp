#include "llama/context.h"

#include "state/state.h"

namespace kvseq {

llama_context_params params_of(const Settings &settings) {
    llama_context_params params = libllama().llama_context_default_params();
    params.n_ctx = settings.n_ctx;
    params.type_k = settings.type_k;
    params.type_v = settings.type_v;
    params.rope_freq_base = settings.rope.base;
    params.rope_freq_scale = settings.rope.scale;
    params.rope_scaling_type = settings.rope.scaling;
    params.yarn_ext_factor = settings.rope.yarn_mix;
    params.yarn_attn_factor = settings.rope.yarn_attention;
    params.yarn_beta_fast = settings.rope.yarn_fast;
    params.yarn_beta_slow = settings.rope.yarn_slow;
    params.yarn_orig_ctx = settings.rope.yarn_context;
    return params;
}

RopeOptions rope_options_of(const llama_context_params &params) {
    return {params.rope_freq_base,   params.rope_freq_scale, params.rope_scaling_type, params.yarn_ext_factor,
            params.yarn_attn_factor, params.yarn_beta_fast,  params.yarn_beta_slow,    params.yarn_orig_ctx};
}

Batch::Batch(llama_context *context) : context_(context), batch_(libllama().llama_batch_ext_init(context)) {
    if (!batch_) {
        throw std::bad_alloc();
    }
}

void Batch::add(int32_t sequence, int32_t token, int32_t position, bool wants_logits) {
    const int32_t index = last_ = libllama().llama_batch_ext_add_token(batch_.get(), sequence, token);
    if (index < 0 || !libllama().llama_batch_ext_set_pos(batch_.get(), index, &position) ||
        !libllama().llama_batch_ext_set_output_logits(batch_.get(), index, wants_logits)) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp cannot take token ", token, " at position ", position);
    }
}

void Batch::add_blank_state() {
    const std::vector<float> zeros(libllama().llama_model_n_embd_out(libllama().llama_get_model(context_)));
    libllama().llama_batch_ext_set_embd_state(batch_.get(), last_,
                                              {zeros.data(), 1, zeros.size()}); // refused if not read
}

void Batch::evaluate() {
    if (const int32_t status = libllama().llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_.get())) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp failed to evaluate a batch, with status ", status, llama_complaint());
    }
    libllama().llama_synchronize(context_);
}

Buffer<uint8_t> copy_state(llama_context *context, int32_t sequence, llama_state_seq_flags flags) {
    Buffer<uint8_t> state(libllama().llama_state_seq_get_size_ext(context, sequence, flags));
    if (state.size() == 0 ||
        libllama().llama_state_seq_get_data_ext(context, state.data(), state.size(), sequence, flags) != state.size()) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp could not save its state", llama_complaint());
    }
    return state;
}

Buffer<uint8_t> copy_every_cell(llama_context *context) {
    const Buffer<uint8_t> whole(libllama().llama_state_get_size(context));
    Reader in({whole.data(), libllama().llama_state_get_data(context, whole.data(), whole.size())});
    in.take(in.get<uint32_t>()); // the architecture's name
    const View body = in.rest();
    const Bytes head = state::Head::sequence_buffer(0).bridge;
    Buffer<uint8_t> state(head.size() + body.size);
    std::copy_n(body.data, body.size, std::copy(head.begin(), head.end(), state.data()));
    return state;
}

Buffer<uint8_t> copy_range(llama_context *context, int32_t sequence, size_t first, size_t last) {
    const auto get = [&](uint8_t *to, size_t size) {
        return libllama().llama_state_seq_get_range(context, to, size, sequence, static_cast<llama_pos>(first),
                                                    static_cast<llama_pos>(last));
    };
    Buffer<uint8_t> state(get(nullptr, 0));
    if (state.size() == 0 || get(state.data(), state.size()) != state.size()) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp could not save its state", llama_complaint());
    }
    return state;
}

bool set_state(llama_context *context, int32_t sequence, View state) {
    llama_memory_t memory = libllama().llama_get_memory(context);
    libllama().llama_memory_seq_rm(memory, sequence, -1, -1);
    if (libllama().llama_state_seq_set_data_ext(context, state.data, state.size, sequence, 0) == state.size) {
        return true;
    }
    libllama().llama_memory_seq_rm(memory, sequence, -1, -1); // a failure can leave cells with unwritten data
    return false;
}

int32_t vocabulary_size(const llama_context *context) {
    return libllama().llama_vocab_n_tokens(libllama().llama_model_get_vocab(libllama().llama_get_model(context)));
}

} // namespace kvseq
