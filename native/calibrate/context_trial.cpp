#include "calibrate/context_trial.h"

namespace kvseq::calibrate {
namespace {

class ContextTailModel final : public TailModel {
  public:
    explicit ContextTailModel(const LlamaContext &context) : context_(context) {}

    size_t vocabulary_size() const override { return kvseq::vocabulary_size(context_.get()); }
    bool has_noise_floor() const override { return true; }
    void load(View state) override { restore_state(context_, state); }

    std::vector<const float *> evaluate(const Tokens &tokens, size_t n_prefix) override {
        context_.evaluate(tokens, n_prefix, tokens.size(), /*logits_from=*/n_prefix);
        return last_logits(context_, tokens.size() - n_prefix);
    }

  private:
    const LlamaContext &context_;
};

} // namespace

void prefill(const LlamaContext &context, const Tokens &text, size_t n_prefix, Progress &progress) {
    context.clear();
    for (size_t first = 0; first < n_prefix; first += LlamaContext::kBatch) {
        const size_t last = std::min<size_t>(first + LlamaContext::kBatch, n_prefix);
        context.evaluate(text, first, last, /*logits_from=*/last);
        progress.advance(static_cast<double>(last - first));
    }
}

void restore_state(const LlamaContext &context, View state) {
    if (!set_state(context.get(), 0, state)) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp refused a state", take_logged_error());
    }
}

std::vector<const float *> last_logits(const LlamaContext &context, size_t n_tokens) {
    std::vector<const float *> logits(n_tokens);
    for (size_t token = 0; token < n_tokens; ++token) {
        logits[token] = libllama().llama_get_logits_ith(context.get(), static_cast<int32_t>(token));
    }
    return logits;
}

std::shared_ptr<TailModel> tails_in(const LlamaContext &context) { return std::make_shared<ContextTailModel>(context); }

} // namespace kvseq::calibrate
