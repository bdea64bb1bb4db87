// How long prefilling and restoring take on this host. That decides whether to restore, and how long to wait for it.
#pragma once

#include "base/digest.h"
#include "cache/stored_prefix.h"
#include "store/store.h"

namespace kvseq {

// Batches of fewer tokens are mostly overhead, so their times are not used.
constexpr size_t kMinTimedTokens = 128;

// Seconds for each token; 0 until it has been measured, by this process or by an earlier one.
struct TokenCosts {
    double prefill = 0;
    double restore = 0; // for each compressed token of a DecodingWork

    // The store keeps the costs of each model, by the digest of its weights.
    static TokenCosts read(const store::Store &store, const Digest &weights);
    void add_to(store::Visit &visit, const Digest &weights) const;
};

class CostModel {
  public:
    // The probe's time stands in for prefill's until that is measured.
    explicit CostModel(double probe_seconds_per_token) : probe_cost_(probe_seconds_per_token) {}

    const TokenCosts &measured() const { return measured_; }
    void set_measured(TokenCosts costs) { measured_ = costs; }
    void note_prefill(size_t n_tokens, double seconds);
    void note_restore(size_t n_tokens, DecodingWork work, double seconds);

    double prefill_seconds(size_t n_tokens) const;
    // How long to wait for a read that would spare prefilling that many tokens.
    double read_timeout(size_t n_tokens) const;
    // Whether restoring `n_gained` tokens takes no longer than prefilling them.
    bool is_worth_restoring(size_t n_gained, DecodingWork work) const;
    // Whether a restore that took that long would have been sooner if its raw chunks had been compressed.
    // `typical_cost` stands in for TokenCosts::restore until that is measured.
    bool shows_slow_disk(DecodingWork work, double seconds, double typical_cost) const;
    // Halves the cost of restoring. That is measured only by restores, so one slow one would rule out all later ones.
    void discount_restore() { measured_.restore /= 2; }

  private:
    const double probe_cost_;
    TokenCosts measured_;
};

} // namespace kvseq
