// The phases in which a Request brings the draft model up to the target.
#include "cache/stored_prefix.h"
#include "session/request.h"

namespace kvseq {
namespace {

constexpr size_t kCatchUpBatchTokens = 128;

} // namespace

Request::Phase Request::look_up_draft(const Deadline &deadline) {
    const size_t n_in_draft = draft_->truncate(n_held_);
    if (!lookup_) {
        Lookup::Query query;
        query.cache = draft_->cache;
        query.tokens = prompt_.prefix(n_held_);
        query.n_held = n_in_draft;
        lookup_.emplace(services_, std::move(query));
    }
    const std::optional<Lookup::Result> found = lookup_->step(deadline);
    if (!found) {
        return Phase::look_up_draft;
    }
    lookup_.reset();
    services_.access_log.add_visit(found->hit);
    const bool restored_target = n_held_ > n_at_start_;
    if (!restored_target || found->hit.length() <= n_in_draft) {
        return Phase::plan_spans;
    }
    start_restore(*draft_, stored_prefix(draft_->cache, found->hit, prompt_, draft_->engine, draft_->id, n_in_draft));
    return Phase::restore_draft;
}

Request::Phase Request::restore_draft(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::restore_draft;
    }
    restore_.reset();
    return Phase::plan_spans;
}

// Whether the draft model, if there is one, can evaluate by itself whatever the target gets from elsewhere.
bool Request::draft_can_catch_up() const {
    return !draft_ || (!draft_->reads_target && !prompt_.has_media(n_held_, prompt_.size()));
}

// A draft model that lags behind the target would fail the host's next batch, and an empty one drafts blind.
Request::Phase Request::catch_up_draft(const Deadline &deadline) {
    if (!draft_) {
        return Phase::prefill;
    }
    size_t n_in_draft = draft_->truncate(n_held_);
    if (draft_->reads_target) {
        // This kind cannot run alone. EAGLE may lag by a token, but only after the host's own batch.
        const size_t allowed_lag = n_known_ == n_at_start_ ? 1 : 0;
        if (n_in_draft + allowed_lag < n_held_) {
            draft_->truncate(0);
        }
        return Phase::prefill;
    }
    if (prompt_.has_media(n_in_draft, n_held_)) { // Only the host can evaluate those.
        draft_->truncate(0);
        return Phase::prefill;
    }
    const size_t batch_tokens = std::min(kCatchUpBatchTokens, draft_->engine.sizes().n_batch);
    while (n_in_draft < n_held_) {
        const Range batch{n_in_draft, std::min(n_held_, n_in_draft + batch_tokens)};
        draft_->evaluator->evaluate(draft_->id, prompt_.tokens, batch);
        n_in_draft = batch.last;
        if (!deadline.is_unlimited()) {
            break; // a host that polls has other sequences to serve
        }
    }
    return n_in_draft == n_held_ ? Phase::prefill : Phase::catch_up_draft;
}

} // namespace kvseq
