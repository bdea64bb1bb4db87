#include "session/cost_model.h"

#include "cache/store_reads.h"

namespace kvseq {
namespace {

constexpr double kTypicalSpeedup = 15; // of restoring over prefill, until both are measured
constexpr double kNegligibleSeconds = 0.005;
constexpr double kMaxPlausibleSeconds = 1e9;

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

void CostModel::note_restore(size_t n_tokens, double decoding_work, double seconds) {
    if (n_tokens >= kMinTimedTokens && seconds > 0) {
        measured_.restore = seconds / decoding_work;
    }
}

double CostModel::prefill_seconds(size_t n_tokens) const {
    const double cost = measured_.prefill > 0 ? measured_.prefill : probe_cost_;
    return static_cast<double>(n_tokens) * cost;
}

double CostModel::read_timeout(size_t n_tokens) const { return std::max(prefill_seconds(n_tokens), kMinReadTimeout); }

bool CostModel::is_worth_restoring(size_t n_gained, double decoding_work) const {
    if (measured_.prefill == 0 || measured_.restore == 0) {
        return decoding_work <= static_cast<double>(n_gained) * kTypicalSpeedup;
    }
    return decoding_work * measured_.restore <= prefill_seconds(n_gained) + kNegligibleSeconds;
}

} // namespace kvseq
