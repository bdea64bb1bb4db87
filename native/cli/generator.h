// A small llama.cpp host: one sequence, with the cache attached through kvseq.h. `run`, `chat` and `warm` use it.
#pragma once

#include "cli/arguments.h"
#include "cli/speculation.h"
#include "llama/model.h"

#include <memory>
#include <optional>
#include <string>

namespace kvseq::cli {

struct ReplyOptions {
    std::optional<size_t> max_tokens; // Without a limit, the reply goes on until the model or the context ends it.
    bool prints_text = false;         // whether to write each token to stdout as it comes
};

// Returns the limit that -n sets, if any.
std::optional<size_t> max_reply_tokens(const Arguments &arguments);

struct Completion {
    std::string text;
    size_t n_cached = 0;    // prompt tokens that were restored, or were still in the context
    size_t n_evaluated = 0; // prompt tokens that llama.cpp evaluated, by its own count
    size_t n_generated = 0;
    size_t n_drafted = 0;
    size_t n_accepted = 0; // draft tokens that proved right
    double first_token_seconds = 0;
    std::string summary; // the request's line in the log; empty if there is no cache
};

class Generator {
  public:
    // Loads the model. The context is made later, when a prompt's length gives its size. `arguments` must outlive the
    // generator.
    explicit Generator(const Arguments &arguments);

    const LlamaModel &model() const { return model_; }

    // Throws if the text cannot fit the context.
    Tokens tokenize(const std::string &text) const;

    // Makes sure that there is a context with room for a prompt and its reply, or throws. complete() calls this too.
    void reserve(size_t n_prompt, const ReplyOptions &reply);

    // Returns the prompt's text in the tokens that are stored, which for a reply are those that the model generated.
    // Call reserve() first.
    Tokens in_stored_tokens(const Tokens &prompt);

    // Restores or prefills the prompt, generates a reply, and saves both. After an interrupt it stops early, and saves
    // what it has evaluated.
    Completion complete(const Tokens &prompt, const ReplyOptions &reply);

    // Lets the cache do its idle work, until the next complete().
    void rest() { kvseq_set_idle(cache_.get(), 1); }

    // Waits until the prompt is on disk, and throws if it could not be stored.
    void confirm_stored(const Tokens &prompt, bool pin);

  private:
    // The value of -c, or 0 if the context may grow as needed.
    size_t fixed_context_size() const { return arguments_.options().model.context.n_ctx; }
    size_t max_context_size() const;
    // Returns the end of the message that refuses a prompt as too long.
    const char *advice_for_long_prompt() const;
    void create_context(size_t n_ctx);
    void attach_cache();

    // Returns how many of the prompt's tokens did not have to be evaluated.
    size_t prefill(const Tokens &prompt);
    void begin_prompt(const Tokens &prompt);
    // Lets the cache restore what it can. Returns the position up to which the host may evaluate before the next call.
    size_t advance_cache(const Tokens &prompt);
    size_t count_evaluated_tokens() const;

    void generate(const ReplyOptions &reply, Completion &completion);
    // Evaluates the last of `tokens` in one batch with the draft tokens that may follow it. Returns their number.
    size_t evaluate_with_draft(const Tokens &tokens, size_t max_draft_tokens);

    // Extends the sequence to the first `n_tokens` of `tokens`, with logits from position `logits_from` on.
    void evaluate(const Tokens &tokens, size_t n_tokens, size_t logits_from);
    void truncate(size_t n_tokens);
    void save_progress();
    // Logs the request, and returns its line. An interrupt may have kept the prefill from reaching the last tokens.
    std::string end_request(size_t n_not_reached);
    void save();

    const Arguments &arguments_;
    Owned<llama_sampler, &LlamaApi::llama_sampler_free> sampler_;
    LlamaModel model_;
    Speculation speculation_;
    std::optional<LlamaContext> context_;
    // This comes after the contexts, so that it is detached before they are freed. It is null if there is no cache.
    std::unique_ptr<kvseq_cache, decltype(&kvseq_detach)> cache_{nullptr, kvseq_detach};
    size_t n_ctx_ = 0;
    Tokens held_; // the tokens whose KV the sequence holds
};

} // namespace kvseq::cli
