// llama.cpp's functions, bound at run time. A Python process has its own libllama and must not get a second. And a
// cache that finds another version can step aside, where a linker would fail or crash.
#pragma once

#include "base/files.h"

#include <ggml-alloc.h>
#include <llama.h>

#include <memory>

// To call another function, add it here. The ggml functions are those that work on libllama's own devices and tensors.
// clang-format off
#define KVSEQ_LLAMA_FUNCTIONS(F) \
    /* the library */ \
    F(llama_version) F(llama_backend_init) F(llama_log_set) \
    /* models */ \
    F(llama_model_default_params) F(llama_model_load_from_file) F(llama_model_free) F(llama_model_get_vocab) \
    F(llama_model_n_ctx_train) F(llama_model_n_embd) F(llama_model_n_embd_out) F(llama_model_n_layer) \
    F(llama_model_n_params) F(llama_model_n_swa) F(llama_model_is_recurrent) F(llama_model_is_hybrid) \
    F(llama_model_has_encoder) F(llama_model_chat_template) F(llama_chat_apply_template) F(llama_adapter_lora_init) \
    F(llama_model_meta_arr_n) F(llama_model_meta_arr_str) \
    /* contexts */ \
    F(llama_context_default_params) F(llama_init_from_model) F(llama_free) F(llama_get_model) F(llama_get_memory) \
    F(llama_n_ctx_seq) F(llama_n_seq_max) F(llama_n_batch) F(llama_n_ubatch) F(llama_set_adapters_lora) \
    F(llama_set_adapter_cvec) F(llama_perf_context) F(llama_perf_context_reset) \
    /* memory and state */ \
    F(llama_memory_clear) F(llama_memory_seq_rm) F(llama_memory_seq_cp) F(llama_memory_seq_pos_min) \
    F(llama_memory_seq_pos_max) F(llama_state_get_size) F(llama_state_get_data) F(llama_state_seq_get_size_ext) \
    F(llama_state_seq_get_data_ext) F(llama_state_seq_set_data_ext) \
    /* evaluation */ \
    F(llama_batch_ext_init) F(llama_batch_ext_free) F(llama_batch_ext_add_token) F(llama_batch_ext_set_embd_state) \
    F(llama_batch_ext_set_pos) F(llama_batch_ext_set_output_logits) F(llama_process) F(llama_synchronize) \
    F(llama_get_logits_ith) \
    /* vocabularies */ \
    F(llama_vocab_n_tokens) F(llama_vocab_is_eog) F(llama_vocab_is_control) F(llama_vocab_type) \
    F(llama_vocab_get_attr) F(llama_vocab_bos) F(llama_vocab_eos) F(llama_vocab_get_add_bos) F(llama_tokenize) \
    F(llama_token_to_piece) F(llama_vocab_get_add_eos) F(llama_vocab_get_text) \
    /* sampling */ \
    F(llama_sampler_chain_default_params) F(llama_sampler_chain_init) F(llama_sampler_chain_add) \
    F(llama_sampler_init_greedy) F(llama_sampler_init_dist) F(llama_sampler_init_top_k) F(llama_sampler_init_top_p) \
    F(llama_sampler_init_min_p) F(llama_sampler_init_temp) F(llama_sampler_sample) F(llama_sampler_free) \
    /* devices */ \
    F(ggml_backend_dev_count) F(ggml_backend_dev_get) F(ggml_backend_dev_name) F(ggml_backend_dev_description) \
    F(ggml_backend_dev_type) F(ggml_backend_dev_init) F(ggml_backend_dev_buffer_type) F(ggml_backend_dev_supports_op) \
    F(ggml_backend_free) F(ggml_backend_tensor_get) F(ggml_backend_tensor_set) F(ggml_backend_graph_compute) \
    /* graphs for them */ \
    F(ggml_init) F(ggml_free) F(ggml_nbytes) F(ggml_tensor_overhead) F(ggml_new_tensor_2d) F(ggml_mul_mat) \
    F(ggml_prec_set_acc) F(ggml_new_graph_custom) F(ggml_graph_overhead_custom) F(ggml_build_forward_expand) \
    F(ggml_gallocr_new) F(ggml_gallocr_free) F(ggml_gallocr_alloc_graph)
// clang-format on

namespace kvseq {

struct LlamaApi {
#define KVSEQ_DECLARE(name) decltype(&::name) name = nullptr; // NOLINT(bugprone-macro-parentheses)
    KVSEQ_LLAMA_FUNCTIONS(KVSEQ_DECLARE)
#undef KVSEQ_DECLARE
    // These two come from patches/, and are null in a llama.cpp without them.
    size_t (*llama_state_seq_get_range)(llama_context *, uint8_t *, size_t, llama_seq_id, llama_pos,
                                        llama_pos) = nullptr;
    size_t (*llama_state_seq_append_range)(llama_context *, const uint8_t *, size_t, llama_seq_id) = nullptr;
};

// Binds to the library at that path, unless one is bound already. Throws KVSEQ_ERR_LLAMA if it is unusable.
void use_llama(const Path &library);
// The bound library. The first call looks for one, as kvseq.h describes, and throws KVSEQ_ERR_LLAMA if none is usable.
const LlamaApi &libllama();

// Silences llama.cpp, now or whenever it is bound, and keeps its errors for take_logged_error(). This is only for
// processes that kvseq owns.
void capture_llama_log();

// A unique_ptr that frees a llama.cpp object through the binding: Owned<llama_model, &LlamaApi::llama_model_free>.
template <auto Free> struct FreeThroughBinding {
    template <class T> void operator()(T *object) const { (libllama().*Free)(object); }
};
template <class T, auto Free> using Owned = std::unique_ptr<T, FreeThroughBinding<Free>>;

} // namespace kvseq
