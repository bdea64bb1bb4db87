// A llama.cpp host in miniature: one sequence, with the cache attached through kvseq.h.
#pragma once

#include "cli/commands.h"
#include "cli/speculation.h"
#include "llama/model.h"

namespace kvseq::cli {

class Generator {
  public:
    // Loads the model. The context follows with the first prompt, whose length sizes it.
    explicit Generator(const Arguments &arguments);

    const LlamaModel &model() const { return model_; }

    // Fails if the text cannot fit the context.
    Tokens tokenize(const std::string &text) const {
        return model_.tokenizer().tokenize_prompt(text, limit(), advice());
    }

    // Makes a context with room for a prompt and its answer, or fails. complete() does this too.
    void reserve(size_t n_prompt, int64_t most);

    struct Outcome {
        size_t cached = 0;    // of the prompt's tokens, restored or still in the context
        size_t evaluated = 0; // as llama.cpp counted them
        size_t generated = 0, drafted = 0, accepted = 0;
        double first_token_seconds = 0;
        std::string text;
    };
    // Completes a prompt, up to `most` tokens if that is not negative, and saves. With `stream` it
    // prints the text as it comes. Stops early, keeping its progress, when interrupted.
    Outcome complete(const Tokens &prompt, int64_t most, bool stream);

    // Waits for the prompt to be on disk, and fails if it is not.
    void confirm_stored(const Tokens &prompt, bool pin);

  private:
    size_t limit() const {
        return arguments_.options.model.context.n_ctx ? arguments_.options.model.context.n_ctx
                                                      : model_.trained_context();
    }
    const char *advice() const {
        return arguments_.options.model.context.n_ctx ? "; raise -c" : ", the model's own limit";
    }
    void read_prompt(const Tokens &prompt, Outcome &outcome);
    void evaluate(const Tokens &tokens, size_t last, size_t logits_from);
    void generate(int64_t most, bool stream, Outcome &outcome);
    // Removes a wrong draft, which leaves `count` tokens.
    void take_back(size_t count);
    void save();

    const Arguments &arguments_;
    Owned<llama_sampler, &LlamaApi::llama_sampler_free> sampler_;
    LlamaModel model_;
    Speculation speculation_;
    std::optional<LlamaContext> runner_;
    std::unique_ptr<kvseq_cache, decltype(&kvseq_detach)> cache_{nullptr, kvseq_detach};
    size_t n_ctx_ = 0;
    Tokens held_; // what the sequence holds
};

} // namespace kvseq::cli
