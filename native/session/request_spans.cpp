// The phases in which a Request reuses approximate KV.
#include "cache/moved_span.h"
#include "session/request.h"

namespace kvseq {

bool Request::may_reuse_spans() const {
    const bool is_lossy = options().level == Level::high || options().level == Level::compact;
    return approximate_cache_ && is_lossy && !needs_checkpoints() && !draft_reads_target() && !prompt_.has_media();
}

Request::Phase Request::plan_spans(const Deadline &deadline) {
    if (!may_reuse_spans() || !SpanPlanner::has_room(prompt_, n_held_) ||
        prompt_.size() > target_.engine.sizes().n_ctx) {
        return Phase::catch_up_draft;
    }
    if (!span_planner_) {
        span_planner_.emplace(services_, SpanSources{target_.cache, approximate_cache_}, prompt_, n_held_,
                              n_exact_ == kAll);
    }
    std::optional<SpanPlan> plan = span_planner_->step(deadline);
    if (!plan) {
        return Phase::plan_spans;
    }
    span_planner_.reset();
    if (plan->is_due_for_refresh) {
        outcome_.reason = reasons::kRefreshed;
        if (n_exact_ != kAll) {
            keep_at_most(n_exact_);
            n_known_ = n_held_;
            n_saved_ = n_held_;
        }
    }
    spans_ = std::move(plan->spans);
    if (!spans_.empty() && outcome_.reason == std::string(reasons::kHit)) {
        outcome_.reason = reasons::kDiffers; // from a prompt that is stored in pieces, where the lookup does not see it
    }
    if (own_prefill_ && !spans_.empty()) {
        own_prefill_->limit(spans_.front().range.first);
    }
    return Phase::catch_up_draft;
}

Request::Phase Request::start_splice() {
    start_restore(target_, moved_span(spans_.front(), prompt_.tokens, target_.engine, target_.id));
    return Phase::splice_span;
}

Request::Phase Request::splice_span(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::splice_span;
    }
    const Span span = std::move(spans_.front());
    spans_.pop_front();
    count_restore();
    restore_.reset();
    if (n_held_ > span.range.first) {
        const bool follows_no_new_run = span.range.first < n_in_pieces_ + kMarginTokens + kMinSpanTokens;
        if (n_exact_ == kAll || follows_no_new_run) {
            n_in_pieces_ = n_held_;
        }
        n_exact_ = std::min(n_exact_, span.range.first);
        outcome_.n_approximate += n_held_ - span.range.first;
        services_.access_log.add_visit(span.path);
    }
    return Phase::catch_up_draft;
}

} // namespace kvseq
