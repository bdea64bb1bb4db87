// Fidelity, measured: how far the next-token distributions after a changed state are from those after
// the original. The continuation is the text's next tokens and then a quotation from deep inside the
// prefix, which only an intact cache can predict.
#pragma once

#include "calibrate/progress.h"
#include "codec/codec.h"
#include "llama/model.h"

namespace kvseq::calibrate {

constexpr size_t kNextTokens = 160, kQuoteTokens = 96, kTailTokens = kNextTokens + kQuoteTokens;
// What a token with logits, late in a context, costs beside one of prefill.
constexpr double kTailCost = 1.4;

struct Score {
    double kl = 0, kl_quote = 0, top1 = 0, bits = 0, token_bits = 0, restore_seconds = 0;

    void add(const Score &other, double share);
};

// The prefix of `text`, then its next tokens, then the quotation.
Tokens with_tail(const Tokens &text, size_t n_prefix);

// Evaluates the first `n_prefix` tokens in an emptied context.
void prefill(const LlamaContext &runner, const Tokens &text, size_t n_prefix, Progress &progress);

// Throws KVSEQ_ERR_MODEL unless the state has a neutral form. The result points into `state`.
state::Kv kv_of(View state, bool has_values);

// Its sliding window, if it has one.
std::optional<state::Kv> window_of(View state, bool has_values);

class Trial {
  public:
    // `state` holds the prefix of `text`, and must outlive the trial.
    Trial(const LlamaContext &runner, View state, const ModelFacts &facts, const Tokens &text, Pool &pool);

    const Tokens &tokens() const { return tokens_; }
    Tokens prefix() const { return first_of(tokens_, n_prefix_); }
    // The state as it comes back from the codec, and in `score` its size and decoding time.
    Buffer<uint8_t> round_trip(codec::EncodeParams encode_params, Score &score) const;

    // After rounding as llama.cpp's quantized caches do.
    Score score_requantized(ggml_type type) const;
    // After a round trip through the codec. The restore time covers decoding and loading into llama.cpp.
    Score score_coded(const codec::EncodeParams &encode_params) const;

    // After any other change.
    Score score(View changed) const;

  private:
    std::vector<const float *> logits_after(View state, double *load_seconds) const;

    const LlamaContext &runner_;
    Pool &pool_;
    View state_;
    ModelFacts facts_;
    size_t n_prefix_, n_vocabulary_;
    Tokens tokens_;
    Buffer<float> probabilities_;
    std::vector<double> entropies_;
};

} // namespace kvseq::calibrate
