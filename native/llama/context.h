// Operations on any llama_context, whether it is a host's or kvseq's own.
#pragma once

#include "llama/binding.h"
#include "model/ggml_log.h"
#include "options/model_options.h"

namespace kvseq {

// llama.cpp's default parameters, with those options.
llama_context_params to_llama_params(const ContextOptions &options);
ContextOptions from_llama_params(const llama_context_params &params);

// Tokens to evaluate together.
class Batch {
  public:
    explicit Batch(llama_context *context);

    void add(int32_t sequence, int32_t token, int32_t position, bool wants_logits);
    // Gives the last token zeros for the target's hidden state, which some drafters read.
    void add_zero_hidden_state();
    // Throws KVSEQ_ERR_LLAMA.
    void evaluate();

  private:
    llama_context *context_;
    Owned<llama_batch_ext, &LlamaApi::llama_batch_ext_free> batch_;
    int32_t last_index_ = -1;
};

// These three return a sequence's state, and throw KVSEQ_ERR_LLAMA.
Buffer<uint8_t> copy_state(llama_context *context, int32_t sequence, llama_state_seq_flags flags = 0);
// For a context with one sequence. It includes the cells that a sliding window has left behind.
Buffer<uint8_t> copy_every_cell(llama_context *context);
// The attention at positions [first, last). This needs the patches.
Buffer<uint8_t> copy_range(llama_context *context, int32_t sequence, size_t first, size_t last);

// Replaces the sequence. If llama.cpp refuses the state, returns false and leaves the sequence empty.
bool set_state(llama_context *context, int32_t sequence, View state);
void clear_sequence(llama_context *context, int32_t sequence);

int32_t vocabulary_size(const llama_context *context);
// Whether the model has recurrent state, alone or beside attention.
bool has_recurrent_state(const llama_model *model);

} // namespace kvseq
