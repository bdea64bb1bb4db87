// Operations on a llama.cpp context that someone else owns.
#pragma once

#include "llama/binding.h"
#include "options/settings.h"

namespace kvseq {

// llama.cpp's defaults, with those of the settings that the KV depends on.
llama_context_params params_of(const Settings &settings);
RopeOptions rope_options_of(const llama_context_params &params);

// Tokens to evaluate together.
class Batch {
  public:
    explicit Batch(llama_context *context);

    void add(int32_t sequence, int32_t token, int32_t position, bool wants_logits);
    // Gives the last token zeros for the target's hidden state, which some drafters read.
    void add_blank_state();
    // Throws KVSEQ_ERR_LLAMA.
    void evaluate();

  private:
    llama_context *context_;
    int32_t last_ = -1;
    Owned<llama_batch_ext, &LlamaApi::llama_batch_ext_free> batch_;
};

Buffer<uint8_t> copy_state(llama_context *context, int32_t sequence, llama_state_seq_flags flags = 0);
// Of a context with one sequence, as that sequence's buffer, with the cells that a sliding window has left behind.
Buffer<uint8_t> copy_every_cell(llama_context *context);
// Needs the patches.
Buffer<uint8_t> copy_range(llama_context *context, int32_t sequence, size_t first, size_t last);

// Replaces the sequence, and leaves it empty if llama.cpp refuses the state.
bool set_state(llama_context *context, int32_t sequence, View state);

int32_t vocabulary_size(const llama_context *context);

} // namespace kvseq
