// Measures fidelity: how far the next-token distributions after a changed state are from those after the original.
//
// The state holds a prefix of a text, and the distributions are compared over a "tail" that follows it. The tail is the
// text's next tokens, and then a quotation from deep inside the prefix, which only an intact cache can predict.
#pragma once

#include "base/progress.h"
#include "codec/codec.h"
#include "model/facts.h"

#include <array>

namespace kvseq::calibrate {

constexpr size_t kNextTokens = 160;
constexpr size_t kQuoteTokens = 96;
constexpr size_t kTailTokens = kNextTokens + kQuoteTokens;
// What a token of the tail costs. It is late in the context and has logits, so it takes longer than one of the prefix.
constexpr double kTailCost = 1.4;

// The quantized caches of llama.cpp with which the levels are compared.
constexpr std::array<ggml_type, 3> kBaselines{GGML_TYPE_Q8_0, GGML_TYPE_Q5_0, GGML_TYPE_Q4_0};

// What a way of keeping a state loses, and what it costs.
struct Score {
    double kl = 0;              // the mean KL divergence over the tail, in nats
    double kl_quote = 0;        // the mean over the quotation alone
    double top1 = 0;            // the share of the tail at which the likeliest token is unchanged
    double bits = 0;            // for each cached value
    double bits_per_token = 0;  // for each token
    double restore_seconds = 0; // 0 if no restore was timed

    // Adds `share` times each of the other's members.
    void add(const Score &other, double share);
};

// Returns the first `n_prefix` tokens of `text`, followed by the tail. `text` must have kNextTokens more.
Tokens with_tail(const Tokens &text, size_t n_prefix);

// These return a state's full attention cache, and its sliding window if it has one. The results point into `state`.
// Both throw KVSEQ_ERR_MODEL unless the state starts with an attention cache that kvseq can read.
state::Kv parse_attention_kv(View state, bool has_values);
std::optional<state::Kv> parse_window_kv(View state, bool has_values);

// Runs a model on the tokens that follow a state.
class TailModel {
  public:
    virtual ~TailModel() = default;

    virtual size_t vocabulary_size() const = 0;
    // Whether it rounds its activations, as llama.cpp does, so that any change of a state costs some KL.
    virtual bool has_noise_floor() const = 0;
    // `state` must outlive the next evaluate().
    virtual void load(View state) = 0;
    // Evaluates the tokens from `n_prefix` on, and returns each one's logits. They are valid until the next call.
    virtual std::vector<const float *> evaluate(const Tokens &tokens, size_t n_prefix) = 0;
};

// The next-token distributions after one original state, against which changed states are scored.
class Trial {
  public:
    // `state` holds a prefix of `text`, and must outlive the trial. Trials may share a model.
    Trial(std::shared_ptr<TailModel> model, View state, const ModelFacts &facts, const Tokens &text, Pool &pool);

    // The prefix and the tail.
    const Tokens &tokens() const { return tokens_; }
    Tokens prefix() const { return prefix_of(tokens_, n_prefix_); }

    // Scores any state of the same prefix. The sizes are left at 0, and the time is that of loading into llama.cpp.
    Score score(View changed) const;
    // Scores the state after rounding it as a llama.cpp cache of that type would.
    Score score_requantized(ggml_type type) const;
    // Scores the state after a round trip through the codec. The time covers decoding and loading into llama.cpp.
    Score score_coded(const codec::EncodeParams &params) const;

    // Returns the state as it comes back from the codec, and sets the sizes and the decoding time in `score`.
    Buffer<uint8_t> round_trip(codec::EncodeParams params, Score &score) const;

  private:
    std::shared_ptr<TailModel> model_;
    Pool &pool_;
    View state_;
    ModelFacts facts_;
    size_t n_prefix_;
    size_t n_vocabulary_;
    Tokens tokens_;
    // The original's distribution after each token of the tail, and its entropy.
    Buffer<float> probabilities_;
    std::vector<double> entropies_;
};

} // namespace kvseq::calibrate
