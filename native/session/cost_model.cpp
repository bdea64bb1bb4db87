#include "session/cost_model.h"

#include "cache/store_reads.h"

namespace kvseq {
namespace {

constexpr double kTypicalSpeedup = 15; // of restoring over prefill, until both are measured
constexpr double kNegligibleSeconds = 0.005;
constexpr double kMaxPlausibleSeconds = 1e9;

constexpr double kSchedulingNoiseSeconds = 0.1;

// On a disk that the raw tier suits, a raw token takes about a fifth of the time of a compressed one.
double as_compressed_tokens(DecodingWork work) { return work.compressed + work.raw / 5; }

std::string prefill_cost_name(const Digest &weights) { return "prefill:" + weights.hex(); }
std::string restore_cost_name(const Digest &weights) { return "restore:" + weights.hex(); }

} // namespace

TokenCosts TokenCosts::read(const store::Store &store, const Digest &weights) {
    return {store.number(prefill_cost_name(weights)), store.number(restore_cost_name(weights))};
}

void TokenCosts::add_to(store::Visit &visit, const Digest &weights) const {
    if (prefill > 0) {
        visit.set[prefill_cost_name(weights)] = prefill;
    }
    if (restore > 0) {
        visit.set[restore_cost_name(weights)] = restore;
    }
}

void CostModel::note_prefill(size_t n_tokens, double seconds) {
    if (n_tokens >= kMinTimedTokens && seconds > 0 && seconds < kMaxPlausibleSeconds) {
        measured_.prefill = seconds / static_cast<double>(n_tokens);
    }
}

void CostModel::note_restore(size_t n_tokens, DecodingWork work, double seconds) {
    if (n_tokens >= kMinTimedTokens && seconds > 0 && work.compressed > work.raw) {
        measured_.restore = seconds / as_compressed_tokens(work);
    }
}

double CostModel::prefill_seconds(size_t n_tokens) const {
    const double cost = measured_.prefill > 0 ? measured_.prefill : probe_cost_;
    return static_cast<double>(n_tokens) * cost;
}

double CostModel::read_timeout(size_t n_tokens) const { return std::max(prefill_seconds(n_tokens), kMinReadTimeout); }

bool CostModel::is_worth_restoring(size_t n_gained, DecodingWork work) const {
    if (measured_.prefill == 0 || measured_.restore == 0) {
        return as_compressed_tokens(work) <= static_cast<double>(n_gained) * kTypicalSpeedup;
    }
    return as_compressed_tokens(work) * measured_.restore <= prefill_seconds(n_gained) + kNegligibleSeconds;
}

bool CostModel::shows_slow_disk(DecodingWork work, double seconds, double typical_cost) const {
    const double cost = measured_.restore > 0 ? measured_.restore : typical_cost;
    return work.raw > work.compressed && seconds > (work.raw + work.compressed) * cost + kSchedulingNoiseSeconds;
}

} // namespace kvseq
