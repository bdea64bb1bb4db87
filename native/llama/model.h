// A model and a context that kvseq loads itself: for the command, for calibration and for measurement.
#pragma once

#include "llama/context.h"
#include "llama/tokenizer.h"
#include "model/facts.h"
#include "options/settings.h"

namespace kvseq {

class LlamaModel {
  public:
    // Loads the weights and the adapters. Throws KVSEQ_ERR_MODEL.
    LlamaModel(const ModelOptions &options, const ComputeOptions &compute);

    llama_model *get() const { return model_.get(); }
    const ModelOptions &options() const { return options_; }
    // The file is read again for these, the first time that they are asked for.
    const ModelFacts &facts() const;
    const LlamaTokenizer &tokenizer() const { return tokenizer_; }
    const llama_vocab *vocabulary() const { return tokenizer_.vocabulary(); }
    uint32_t trained_context() const { return libllama().llama_model_n_ctx_train(get()); }
    // The devices that it runs on, as ggml names them.
    std::string back_end() const;

    // The parameters of a context of that size, with the model's options.
    llama_context_params context_params(uint32_t n_ctx) const;
    // The same, but enlarged if that is needed to get the LongRoPE factors that Identity::of() stands for.
    llama_context_params params_for_identity(uint32_t n_ctx) const;
    // Sets the LoRAs and control vectors on one of this model's contexts.
    void apply_adapters(llama_context *context) const;

  private:
    const ModelOptions options_;
    const ComputeOptions compute_;
    Owned<llama_model, &LlamaApi::llama_model_free> model_;
    const LlamaTokenizer tokenizer_;
    const std::vector<llama_adapter_lora *> loras_; // the model frees them
    const std::vector<float> control_vector_;       // the sum of all, by layer from 1; empty if there are none
    mutable std::optional<ModelFacts> facts_;
};

// Loads a model's vocabulary alone: a TokenizerLoader.
std::shared_ptr<const Tokenizer> load_tokenizer(const ModelOptions &options);

// Throws KVSEQ_ERR_MODEL unless the two tokenize alike.
void require_same_vocabulary(const LlamaModel &target, const LlamaModel &draft_model);

class LlamaContext {
  public:
    static constexpr uint32_t kBatch = 512;

    // The model must outlive it.
    LlamaContext(const LlamaModel &model, const llama_context_params &params);

    llama_context *get() const { return context_.get(); }
    const llama_context_params &params() const { return params_; }

    // Evaluates tokens[first, last) in sequence 0, at those positions, in one batch of at most kBatch.
    // Logits are computed from position `logits_from` on.
    void evaluate(const Tokens &tokens, size_t first, size_t last, size_t logits_from) const;
    void clear() const;

  private:
    llama_context_params params_;
    Owned<llama_context, &LlamaApi::llama_free> context_;
};

} // namespace kvseq
