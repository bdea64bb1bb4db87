// llama.cpp's functions, bound at run time. A Python process has its own libllama and must not get a
// second; and a cache that finds another version can step aside, where a linker would fail or crash.
#pragma once

#include "base/files.h"

#include <ggml-alloc.h>
#include <gguf.h>
#include <llama.h>

#include <memory>

// clang-format off
#define KVSEQ_LLAMA_FUNCTIONS(F) \
    F(llama_version) F(llama_backend_init) F(llama_log_set) F(llama_model_default_params) \
    F(llama_context_default_params) F(llama_model_load_from_file) F(llama_model_free) F(llama_init_from_model) \
    F(llama_free) F(llama_get_model) F(llama_get_memory) F(llama_n_ctx_seq) F(llama_n_seq_max) F(llama_n_batch) \
    F(llama_n_ubatch) F(llama_model_get_vocab) F(llama_model_n_ctx_train) F(llama_model_n_embd) F(llama_model_n_layer) \
    F(llama_model_n_embd_out) F(llama_model_n_params) F(llama_model_n_swa) F(llama_model_is_recurrent) F(llama_model_is_hybrid) F(llama_model_has_encoder) \
    F(llama_model_chat_template) F(llama_chat_apply_template) F(llama_adapter_lora_init) \
    F(llama_set_adapters_lora) F(llama_set_adapter_cvec) F(llama_memory_clear) F(llama_memory_seq_rm) \
    F(llama_memory_seq_cp) F(llama_memory_seq_pos_min) F(llama_memory_seq_pos_max) F(llama_state_seq_get_size_ext) \
    F(llama_state_seq_get_data_ext) F(llama_state_seq_set_data_ext) F(llama_batch_ext_init) F(llama_batch_ext_free) \
    F(llama_batch_ext_add_token) F(llama_batch_ext_set_embd_state) F(llama_batch_ext_set_pos) F(llama_batch_ext_set_output_logits) \
    F(llama_process) F(llama_synchronize) F(llama_get_logits_ith) F(llama_perf_context) \
    F(llama_perf_context_reset) F(llama_vocab_n_tokens) F(llama_vocab_is_eog) F(llama_vocab_is_control) \
    F(llama_vocab_type) F(llama_vocab_get_attr) \
    F(llama_vocab_bos) F(llama_vocab_eos) F(llama_vocab_get_add_bos) F(llama_tokenize) F(llama_token_to_piece) \
    F(llama_sampler_chain_default_params) F(llama_sampler_chain_init) F(llama_sampler_chain_add) \
    F(llama_sampler_init_greedy) F(llama_sampler_init_dist) F(llama_sampler_init_top_k) \
    F(llama_sampler_init_top_p) F(llama_sampler_init_min_p) F(llama_sampler_init_temp) F(llama_sampler_sample) \
    F(llama_sampler_free) \
    F(ggml_backend_dev_count) F(ggml_backend_dev_get) F(ggml_backend_dev_name) F(ggml_backend_dev_description) \
    F(ggml_backend_dev_type) F(ggml_backend_tensor_get) F(ggml_get_type_traits) F(ggml_nbytes) F(ggml_init) F(ggml_free) \
    F(ggml_new_tensor_1d) F(ggml_set_name) F(ggml_tensor_overhead) \
    F(ggml_backend_dev_init) F(ggml_backend_dev_buffer_type) F(ggml_backend_dev_supports_op) F(ggml_backend_free) \
    F(ggml_backend_tensor_set) F(ggml_backend_graph_compute) F(ggml_gallocr_new) F(ggml_gallocr_free) \
    F(ggml_gallocr_alloc_graph) F(ggml_new_tensor_2d) F(ggml_mul_mat) F(ggml_prec_set_acc) F(ggml_new_graph_custom) \
    F(ggml_graph_overhead_custom) F(ggml_build_forward_expand) F(llama_state_get_size) F(llama_state_get_data) \
    F(gguf_init_empty) F(gguf_init_from_file) F(gguf_init_from_buffer) F(gguf_free) F(gguf_find_key) \
    F(gguf_get_kv_type) F(gguf_get_val_data) F(gguf_get_val_str) F(gguf_get_arr_type) F(gguf_get_arr_n) \
    F(gguf_get_arr_data) F(gguf_get_data_offset) F(gguf_find_tensor) F(gguf_get_tensor_offset) \
    F(gguf_get_tensor_ne) F(gguf_get_tensor_type) F(gguf_get_tensor_size) F(gguf_set_val_str) \
    F(gguf_set_val_u32) F(gguf_set_arr_data) F(gguf_add_tensor) F(gguf_get_meta_size) F(gguf_get_meta_data)
// clang-format on

namespace kvseq {

struct LlamaApi {
#define KVSEQ_DECLARE(name) decltype(&::name) name = nullptr; // NOLINT(bugprone-macro-parentheses)
    KVSEQ_LLAMA_FUNCTIONS(KVSEQ_DECLARE)
#undef KVSEQ_DECLARE
    // From patches/; null in a llama.cpp without them.
    size_t (*llama_state_seq_get_range)(llama_context *, uint8_t *, size_t, llama_seq_id, llama_pos,
                                        llama_pos) = nullptr;
    size_t (*llama_state_seq_append_range)(llama_context *, const uint8_t *, size_t, llama_seq_id) = nullptr;
};

// Both throw KVSEQ_ERR_LLAMA if there is no usable library.
void use_llama(const Path &library);
const LlamaApi &libllama();

// Frees a llama.cpp object through the binding.
template <auto Free> struct Release {
    template <class T> void operator()(T *object) const { (libllama().*Free)(object); }
};
template <class T, auto Free> using Owned = std::unique_ptr<T, Release<Free>>;

// Silences llama.cpp, for processes that kvseq owns, and keeps its first error for our own messages.
void capture_llama_log();
// ": " and the first error since the last call, or nothing.
std::string llama_complaint();

} // namespace kvseq
