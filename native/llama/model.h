// A model and a context that kvseq loads itself: for the command line, calibration and measurement.
#pragma once

#include "llama/context.h"
#include "model/facts.h"

namespace kvseq {

// Empty for a token that the vocabulary lacks.
std::string piece_of(const llama_vocab *vocabulary, int32_t token, bool markup);

// The limit for commands that only look at the store: a host may run a model past its trained context.
size_t longest_stored_prompt(const Settings &settings, const ModelFacts &facts);

// Throws KVSEQ_ERR_ARGUMENT if a prompt has more than `limit` tokens. `advice` ends the message.
void require_room(size_t n_tokens, size_t limit, const char *advice);

class LlamaModel {
  public:
    // With `vocabulary_only` it can tokenize, and no more. Throws KVSEQ_ERR_MODEL.
    LlamaModel(const Settings &settings, bool vocabulary_only);

    const Settings &settings() const { return settings_; }
    ModelFacts facts() const { return ModelFacts::read(settings_.model, settings_.rope); }
    llama_model *get() const { return model_.get(); }
    const llama_vocab *vocabulary() const { return libllama().llama_model_get_vocab(get()); }
    // The devices that it runs on, as ggml names them.
    std::string back_end() const;
    uint32_t trained_context() const { return libllama().llama_model_n_ctx_train(get()); }

    // `whole` adds the model's opening token. `markup` lets text such as <|im_start|> stand for control tokens.
    Tokens tokenize(const std::string &text, bool whole = true, bool markup = true) const;
    // Those of the whole text or, if that has many more than `count`, of a start of it that has more too. It takes
    // time and memory for `count` tokens, however long the text.
    Tokens tokenize_start(const std::string &text, size_t count) const;
    // Throws as require_room() does.
    Tokens tokenize_prompt(const std::string &text, size_t limit, const char *advice = "") const;
    std::string piece(int32_t token, bool markup) const { return piece_of(vocabulary(), token, markup); }
    std::string text(const Tokens &tokens, size_t first, size_t last) const;

    // The settings' context parameters.
    llama_context_params context_params(uint32_t n_ctx) const;
    // The same, but enlarged if need be to get the LongRoPE factors of Identity::of().
    llama_context_params params_for_identity(uint32_t n_ctx) const;

  private:
    friend class LlamaContext;
    void load_adapters();

    Settings settings_;
    Owned<llama_model, &LlamaApi::llama_model_free> model_;
    std::vector<llama_adapter_lora *> loras_; // the model frees them
    std::vector<float> control_vector_;
};

// Throws KVSEQ_ERR_MODEL unless the two tokenize alike.
void require_draft_for(const LlamaModel &target, const LlamaModel &draft);

class LlamaContext {
  public:
    static constexpr uint32_t kBatch = 512;

    // The model must outlive it.
    LlamaContext(const LlamaModel &model, const llama_context_params &params);

    llama_context *get() const { return context_.get(); }
    const llama_context_params &params() const { return params_; }

    // Evaluates tokens[first, last) in sequence 0, at those positions, in one batch of at most kBatch.
    // Logits are computed from `logits_from` on.
    void evaluate(const Tokens &tokens, size_t first, size_t last, size_t logits_from) const;
    void clear() const;

  private:
    llama_context_params params_;
    Owned<llama_context, &LlamaApi::llama_free> context_;
};

} // namespace kvseq
