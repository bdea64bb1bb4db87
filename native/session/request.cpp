#include "session/request.h"

#include "base/clock.h"
#include "cache/moved_span.h"
#include "cache/stored_prefix.h"
#include "session/checkpoint_plan.h"
#include "session/queue_save.h"

#include <utility>

namespace kvseq {
namespace {

constexpr int kMaxRestores = 3; // each but the first goes around a bad record
constexpr size_t kCatchUpBatchTokens = 128;
constexpr size_t kMinProgressTokens = 512;

} // namespace

Request::Request(SessionServices &services, CachedSequence target, std::optional<CachedSequence> draft_model,
                 Start start)
    : services_(services), target_(std::move(target)), draft_(std::move(draft_model)), prompt_(std::move(start.prompt)),
      approximate_cache_(std::move(start.approximate_cache)), n_exact_(start.n_exact),
      n_from_store_(start.n_from_store) {
    outcome_.n_prompt = prompt_.size();
    // Approximate KV is kept only for a request that asks for it.
    keep_at_most(approximate_cache_ ? start.n_held : std::min(start.n_held, start.n_exact));
}

// Removes the rest of what the sequences held when the request began.
void Request::keep_at_most(size_t n_tokens) {
    n_held_ = target_.truncate(n_tokens);
    n_at_start_ = n_held_;
    n_from_store_ = std::min(n_from_store_, n_held_);
    if (n_held_ <= n_exact_) {
        n_exact_ = kAll;
    }
    n_in_pieces_ = n_held_ - std::min(n_held_, kMinSpanTokens); // The last turn may have been too short to store.
    outcome_.n_from_memory = n_held_;
    outcome_.n_restored = 0;
    outcome_.n_approximate = n_held_ - std::min(n_held_, n_exact_);
    if (draft_) {
        draft_->truncate(n_held_);
    }
}

kvseq_step Request::advance(size_t n_held, double seconds) {
    const Deadline deadline(seconds);
    if (phase_ == Phase::prefill) {
        if (n_held > prompt_.size()) {
            fail(KVSEQ_ERR_ARGUMENT, "more tokens are held than the prompt has");
        }
        n_held_ = n_held;
    }
    if (own_prefill_) {
        own_prefill_->serve();
    }

    while (phase_ != Phase::prefill || next_stop() == n_held_) {
        const Phase before = phase_;
        try {
            phase_ = run_phase(deadline);
        } catch (const std::exception &error) {
            target_.cache->store().warn_once(join("not restored: ", error.what()));
            recover_from_failure();
        }
        const bool is_unfinished = phase_ == before && phase_ != Phase::prefill;
        if (is_unfinished && !deadline.is_unlimited()) {
            break;
        }
    }

    kvseq_step step{};
    step.n_ready = n_held_;
    step.n_exact = std::min(n_held_, n_exact_);
    if (phase_ == Phase::prefill) {
        step.stop = std::min(next_stop(), prompt_.size());
    } else {
        step.stop = n_held_;
        step.is_restoring = 1;
        step.needs_room = needs_room_ ? 1 : 0;
    }
    return step;
}

Request::Phase Request::run_phase(const Deadline &deadline) {
    switch (phase_) {
    case Phase::look_up_target:
        return look_up_target(deadline);
    case Phase::restore_target:
        return restore_target(deadline);
    case Phase::await_copy:
        return await_copy(deadline);
    case Phase::restore_copy:
        return restore_copy(deadline);
    case Phase::look_up_draft:
        return look_up_draft(deadline);
    case Phase::restore_draft:
        return restore_draft(deadline);
    case Phase::plan_spans:
        return plan_spans(deadline);
    case Phase::splice_span:
        return splice_span(deadline);
    case Phase::catch_up_draft:
        return catch_up_draft(deadline);
    case Phase::prefill:
        break;
    }
    return handle_stop(deadline);
}

// Leaves sequences from which the host can prefill, whichever phase failed.
void Request::recover_from_failure() {
    const bool may_be_half_written = restore_.has_value();
    n_held_ = target_.truncate(may_be_half_written ? 0 : n_held_);
    if (draft_) {
        const size_t allowed_lag = draft_->reads_target ? 1 : 0;
        if (draft_->truncate(n_held_) + allowed_lag < n_held_) {
            draft_->truncate(0);
        }
    }
    if (n_held_ == 0) {
        keep_at_most(0);
    }
    restore_.reset();
    spans_.clear();
    checkpoint_stops_.erase(n_held_);
    outcome_.reason = reasons::kUnreadable;
    phase_ = Phase::prefill;
}

// ---- The target ----

Request::Phase Request::look_up_target(const Deadline &deadline) {
    if (!lookup_) {
        start_target_lookup();
    }
    std::optional<Lookup::Result> found = lookup_->step(deadline);
    if (!found) {
        return Phase::look_up_target;
    }
    lookup_.reset();
    const bool has_failed_before = n_restores_ > 0 && found->hit.last_record() == found_.hit.last_record();
    found_ = std::move(*found);
    found_.hit.match.cut(outside_media(prompt_.tokens, std::min(found_.hit.length(), found_.hit.limit)));
    if (n_from_store_ > found_.hit.limit) {
        keep_at_most(found_.hit.limit);
    }
    if (has_failed_before || !decide_to_restore()) {
        return ask_for_copy(deadline);
    }
    start_target_restore(deadline);
    return Phase::restore_target;
}

// The last token that fits the context is left to the host, which needs its logits.
Tokens Request::restorable_tokens() const {
    const size_t n_fitting = std::min(prompt_.size(), target_.engine.sizes().n_ctx);
    return prompt_.prefix(outside_media(prompt_.tokens, n_fitting == 0 ? 0 : n_fitting - 1));
}

void Request::start_target_lookup() {
    Lookup::Query query;
    query.cache = target_.cache;
    query.tokens = restorable_tokens();
    query.n_held = n_held_;
    if (!needs_checkpoints()) { // Otherwise a limit would cost all the tokens back to an earlier checkpoint.
        query.n_prompt = prompt_.size();
    }
    if (!draft_can_catch_up()) {
        query.dependent_draft_cache = draft_->cache;
    }
    if (n_restores_ == 0) {
        lookup_.emplace(services_, std::move(query), prompt_);
    } else {
        lookup_.emplace(services_, std::move(query));
    }
}

bool Request::decide_to_restore() {
    const Range missing{n_held_, found_.hit.length()};
    if (missing.last <= missing.first || n_exact_ != kAll) {
        return false;
    }
    if (prompt_.has_media(missing.first, missing.last)) {
        return true; // The costs are those of text, and a projector takes far longer.
    }
    if (services_.costs.is_worth_restoring(missing.size(), decoding_work(target_.engine, found_.hit.match, missing))) {
        return true;
    }
    if (n_held_ == 0) {
        services_.costs.discount_restore();
    }
    return false;
}

void Request::start_target_restore(const Deadline &deadline) {
    // A host that blocks anyway lets its saves drain first, so that it holds one large state at a time.
    const std::optional<state::Layout> &layout = target_.engine.format().attention;
    if (deadline.is_unlimited() && layout) {
        const size_t n_stored = found_.hit.length();
        services_.saves.wait_for_memory(n_stored * layout->shape.token_bytes(),
                                        save_wait_seconds(n_stored - n_held_) / 2);
    }
    ++n_restores_;
    start_restore(target_, stored_prefix(target_.cache, found_.hit, prompt_, target_.engine, target_.id, n_held_));
}

void Request::start_restore(const CachedSequence &sequence, RestoreSource source) {
    const double timeout = services_.costs.read_timeout(source.tokens.size() - source.n_held);
    restore_.emplace(sequence.engine, sequence.id, std::move(source), services_.reads, timeout,
                     sequence.cache->store());
}

// Returns whether the restore is done.
bool Request::step_restore(const Deadline &deadline) {
    const Restore::State state = restore_->step(deadline);
    needs_room_ = state == Restore::State::needs_room;
    return state == Restore::State::done;
}

Request::Phase Request::restore_target(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::restore_target;
    }
    learn_from_restore();
    count_restore();
    n_from_store_ = n_held_;
    const bool tries_again = restore_->met_bad_record() && n_restores_ < kMaxRestores;
    restore_.reset();
    if (tries_again) {
        return Phase::look_up_target;
    }
    return ask_for_copy(deadline);
}

// Takes the sequence's length from a restore that is done. One that failed may have cost tokens that were held.
void Request::count_restore() {
    const size_t n_before = std::exchange(n_held_, restore_->n_held());
    if (n_held_ < n_before) {
        keep_at_most(n_held_);
        return;
    }
    const double prefill_seconds = static_cast<double>(n_held_ - n_before) * services_.costs.measured().prefill;
    outcome_.n_restored += n_held_ - n_before;
    outcome_.seconds_saved += std::max(0.0, prefill_seconds - restore_->decode_seconds());
}

void Request::learn_from_restore() {
    // About what one thread decodes in a second, in bytes of state.
    constexpr double kTypicalDecodingRate = 150e6;

    const Range wanted{n_held_, found_.hit.length()};
    const DecodingWork work = decoding_work(target_.engine, found_.hit.match, wanted);
    const double seconds = restore_->decode_seconds();
    if (restore_->is_complete()) {
        services_.costs.note_restore(wanted.size(), work, seconds);
    }
    if (const std::optional<state::Layout> &layout = target_.engine.format().attention) {
        const int n_threads = target_.cache->resources().n_threads;
        const double rate = kTypicalDecodingRate * (n_threads > 0 ? n_threads : default_threads());
        const double typical_cost = static_cast<double>(layout->shape.token_bytes()) / rate;
        if (!found_.hit.checkpoint && services_.costs.shows_slow_disk(work, seconds, typical_cost)) {
            services_.access_log.add_slow_disk(target_.cache->store().config());
        }
    }
}

// ---- A prefix that another request is prefilling ----

Request::Phase Request::ask_for_copy(const Deadline &deadline) {
    // A host that blocks could not evaluate the other prompt meanwhile.
    if (deadline.is_unlimited() || n_exact_ != kAll || !draft_can_catch_up()) {
        return finish_target();
    }
    const SharedPrefills::Offer offer = services_.prefills.best_offer(*target_.cache, restorable_tokens(), n_held_);
    if (offer.n_tokens == 0) {
        return finish_target();
    }
    awaited_prefill_ = offer.prefill;
    awaited_copy_ = offer.prefill.lock()->ask({n_held_, offer.n_tokens});
    return Phase::await_copy;
}

Request::Phase Request::await_copy(const Deadline &deadline) {
    const std::shared_ptr<SharedPrefill> prefill = awaited_prefill_.lock();
    if (prefill) {
        prefill->serve();
    }
    if (awaited_copy_->n_tokens > 0) {
        start_restore(target_,
                      copied_prefix(std::move(awaited_copy_), prompt_.tokens, target_.engine, target_.id, n_held_));
        return Phase::restore_copy;
    }
    if (prefill && prefill->has_promised(awaited_copy_) && !deadline.is_unlimited()) {
        return Phase::await_copy;
    }
    awaited_copy_.reset();
    return Phase::look_up_target; // The other request may have saved what it got to.
}

Request::Phase Request::restore_copy(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::restore_copy;
    }
    const bool is_complete = restore_->is_complete();
    const size_t n_before = std::exchange(n_held_, restore_->n_held());
    restore_.reset();
    if (n_held_ < n_before) {
        keep_at_most(n_held_);
    } else {
        outcome_.n_from_memory += n_held_ - n_before;
        n_from_store_ = n_held_;
    }
    return is_complete ? ask_for_copy(deadline) : finish_target();
}

// ---- The end of exact reuse ----

Request::Phase Request::finish_target() {
    n_known_ = n_held_;
    n_saved_ = n_held_;
    outcome_.fork = found_.fork;
    outcome_.reason = reason_for_prefill();
    if (!prompt_.empty()) {
        services_.access_log.add_visit(found_.hit);
    }
    if (needs_checkpoints() && !prompt_.empty()) {
        checkpoint_stops_ = plan_checkpoints(prompt_, n_held_, found_, target_.engine.sizes(), services_);
    }
    if (options().shares_prefills) {
        own_prefill_ = services_.prefills.add(target_, prompt_);
        own_prefill_->limit(n_exact_);
    }
    return draft_ ? Phase::look_up_draft : Phase::plan_spans;
}

const char *Request::reason_for_prefill() const {
    // A restore may leave this many stored tokens to be evaluated, for fidelity or to end at a checkpoint.
    constexpr size_t kNegligibleTokens = 32;
    const Fork &fork = found_.fork;
    if (n_held_ + 1 >= prompt_.size()) {
        return reasons::kHit;
    }
    if (found_.has_failed || (n_restores_ > 0 && n_held_ < found_.hit.length())) {
        return reasons::kUnreadable;
    }
    if (n_held_ + kNegligibleTokens < found_.hit.length()) {
        return reasons::kPrefillSooner;
    }
    if (n_held_ + kNegligibleTokens < fork.position && needs_checkpoints()) {
        return reasons::kNoCheckpoint;
    }
    if (fork.has_other_branch && n_held_ <= fork.position) {
        return reasons::kDiffers;
    }
    return n_held_ == 0 && fork.position == 0 ? reasons::kEmpty : reasons::kHit;
}

// ---- The draft model ----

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

// ---- Approximate reuse ----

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

// ---- Stops in the prefill ----

// The first position from here on at which the host must call advance() again; kAll if there is none.
size_t Request::next_stop() const {
    size_t stop = own_prefill_ ? own_prefill_->next_stop(n_held_) : kAll;
    if (const auto checkpoint = checkpoint_stops_.lower_bound(n_held_); checkpoint != checkpoint_stops_.end()) {
        stop = std::min(stop, *checkpoint);
    }
    if (!spans_.empty() && spans_.front().range.first >= n_held_) {
        stop = std::min(stop, spans_.front().range.first);
    }
    return stop;
}

Request::Phase Request::handle_stop(const Deadline &deadline) {
    if (!spans_.empty()) {
        start_restore(target_, moved_span(spans_.front(), prompt_.tokens, target_.engine, target_.id));
        return Phase::splice_span;
    }
    checkpoint_stops_.erase(n_held_);
    take_checkpoint(target_, deadline);
    if (draft_) {
        take_checkpoint(*draft_, deadline);
    }
    return Phase::prefill;
}

bool Request::needs_checkpoints() const {
    if (options().level == Level::replay) {
        return false;
    }
    return target_.engine.format().needs_checkpoints() || (draft_ && draft_->engine.format().needs_checkpoints());
}

void Request::take_checkpoint(CachedSequence &sequence, const Deadline &deadline) {
    switch (sequence.engine.format().checkpoint_kind) {
    case CheckpointKind::none:
        break;
    case CheckpointKind::partial:
        if (sequence.length() == n_held_) {
            sequence.checkpoints.push_back(
                {static_cast<uint32_t>(n_held_), sequence.engine.read_checkpoint(sequence.id)});
        }
        break;
    case CheckpointKind::whole: // too large to keep several of in memory
        save_sequence(sequence, prompt_.prefix(n_held_), deadline);
        break;
    }
}

// ---- Saving ----

bool Request::save_progress(size_t n_held) {
    if (phase_ != Phase::prefill || prompt_.empty() || options().level == Level::replay) {
        return false;
    }
    // This leaves the chunks and the checkpoints as one save of the whole prompt would.
    size_t n_tokens = std::min({n_held, target_.length(), prompt_.size() - 1, n_exact_});
    if (!needs_checkpoints()) {
        n_tokens -= n_tokens % codec::kChunkTokens;
    }
    n_tokens = outside_media(prompt_.tokens, n_tokens);
    // A copy of only the new tokens costs nothing extra. Any other is made at growing intervals, and one at a time.
    size_t interval = kMinProgressTokens;
    if (needs_checkpoints() || !target_.engine.has_ranged_access()) {
        interval = std::max({interval, (n_saved_ - n_known_) / 2, n_saved_ / 16});
    }
    if (n_tokens < n_saved_ + interval ||
        (!target_.engine.has_ranged_access() && !services_.saves.wait_until_written(target_.cache.get(), 0))) {
        return false;
    }
    save_exact(prompt_.prefix(n_tokens), /*is_progress=*/true);
    n_saved_ = n_tokens;
    return true;
}

void Request::save(const Tokens &tokens) {
    if (own_prefill_) {
        own_prefill_->limit(common_prefix(prompt_.tokens, tokens));
        own_prefill_->serve();
        own_prefill_.reset();
    }
    if (restore_ || tokens.empty()) {
        return;
    }
    if (tokens.size() <= n_exact_) {
        save_exact(tokens, /*is_progress=*/false);
        return;
    }
    // A changing header and its margin would be of no use to any later prompt.
    if (n_exact_ >= n_known_ + kMarginTokens + kMinSpanTokens) {
        save_exact(prefix_of(tokens, n_exact_), /*is_progress=*/false);
    }
    if (may_reuse_spans()) {
        queue_pieces(tokens, std::max(n_in_pieces_, n_exact_), target_, approximate_cache_, services_);
    }
}

void Request::save_exact(const Tokens &tokens, bool is_progress) {
    const Deadline unlimited(-1);
    // The draft model goes first, since the target's KV may be predicted from it.
    if (draft_) {
        save_sequence(*draft_, tokens, unlimited, is_progress);
    }
    save_sequence(target_, tokens, unlimited, is_progress);
}

void Request::save_sequence(CachedSequence &sequence, const Tokens &tokens, const Deadline &deadline,
                            bool is_progress) {
    Save save;
    if (sequence.engine.starts_at_zero(sequence.id)) {
        const size_t n_named = sequence.engine.positions(sequence.id).count_named(tokens);
        save.tokens = prefix_of(tokens, outside_media(tokens, std::min(n_named, sequence.length())));
    }
    const size_t n_of_prompt = common_prefix(prompt_.tokens, save.tokens);
    save.n_prompt = is_progress ? prompt_.size() : n_of_prompt;
    if (n_saved_ > n_known_) {
        save.first_new = n_known_;
    }
    save.message_ends = services_.message_ends;
    if (needs_checkpoints()) {
        save.last_user_end = services_.last_user_end(save.tokens);
    }
    for (Checkpoint &checkpoint : std::exchange(sequence.checkpoints, {})) {
        if (checkpoint.position <= n_of_prompt) {
            save.checkpoints.push_back(std::move(checkpoint));
        }
    }
    save.can_calibrate = !sequence.reads_target;
    if (options().predictor == Predictor::draft && draft_ && &sequence == &target_) {
        save.draft_cache = draft_->cache;
    }
    const auto wait_seconds = [&](size_t n_new) { return is_progress ? 0 : save_wait_seconds(n_new); };
    queue_save(std::move(save), sequence, services_, wait_seconds, deadline);
}

// How long to wait for earlier saves to free their memory, for the sake of that many tokens.
double Request::save_wait_seconds(size_t n_tokens) const {
    // A host with ranged access is the patched server, whose other requests would wait too, and gain nothing.
    if (target_.engine.has_ranged_access() || target_.cache->store().lock().is_stuck()) {
        return 0;
    }
    return services_.costs.prefill_seconds(n_tokens);
}

} // namespace kvseq
