#include "session/request.h"

#include "base/clock.h"
#include "cache/stored_prefix.h"
#include "session/checkpoint_plan.h"
#include "session/queue_save.h"

#include <utility>

namespace kvseq {
namespace {

constexpr int kMaxRestores = 3; // each but the first goes around a bad record
constexpr size_t kCatchUpBatchTokens = 128;

} // namespace

Request::Request(SessionServices &services, CachedSequence target, std::optional<CachedSequence> draft_model,
                 Start start)
    : services_(services), target_(std::move(target)), draft_(std::move(draft_model)), prompt_(std::move(start.prompt)),
      reuse_edits_(start.reuse_edits), n_before_edit_(start.n_before_edit), n_from_store_(start.n_from_store) {
    // Approximate KV is kept only for a request that asks for it.
    keep_at_most(reuse_edits_ ? start.n_held : std::min(start.n_held, start.n_before_edit));
}

// Removes the rest of what the sequences held when the request began.
void Request::keep_at_most(size_t n_tokens) {
    n_held_ = target_.truncate(n_tokens);
    n_at_start_ = n_held_;
    n_from_store_ = std::min(n_from_store_, n_held_);
    if (n_held_ <= n_before_edit_) {
        n_before_edit_ = kAll;
    }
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

    while (phase_ != Phase::prefill || stops_.count(n_held_) != 0) {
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
    step.n_exact = std::min(n_held_, n_before_edit_);
    if (phase_ == Phase::prefill) {
        const auto next_stop = stops_.upper_bound(n_held_);
        step.stop = next_stop == stops_.end() ? prompt_.size() : *next_stop;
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
    case Phase::look_up_draft:
        return look_up_draft(deadline);
    case Phase::restore_draft:
        return restore_draft(deadline);
    case Phase::look_up_edit:
        return look_up_edit(deadline);
    case Phase::splice_edit:
        return splice_edit(deadline);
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
    restore_.reset();
    edit_.reset();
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
    found_.hit.match.cut(std::min(found_.hit.length(), found_.hit.limit));
    if (n_from_store_ > found_.hit.limit) {
        keep_at_most(found_.hit.limit);
    }
    if (has_failed_before || !decide_to_restore()) {
        return finish_target();
    }
    start_target_restore(deadline);
    return Phase::restore_target;
}

void Request::start_target_lookup() {
    // The last token that fits the context is left to the host, which needs its logits.
    const size_t n_fitting = std::min(prompt_.size(), target_.engine.sizes().n_ctx);
    Lookup::Query query;
    query.cache = target_.cache;
    query.tokens = prompt_.prefix(n_fitting == 0 ? 0 : n_fitting - 1);
    query.n_held = n_held_;
    if (!needs_checkpoints()) { // Otherwise a limit would cost all the tokens back to an earlier checkpoint.
        query.n_prompt = prompt_.size();
    }
    if (draft_reads_target()) {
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
    if (missing.last <= missing.first || n_before_edit_ != kAll) {
        return false;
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
    n_held_ = restore_->n_held();
    n_from_store_ = n_held_;
    const bool tries_again = restore_->met_bad_record() && n_restores_ < kMaxRestores;
    restore_.reset();
    if (tries_again) {
        return Phase::look_up_target;
    }
    return finish_target();
}

void Request::learn_from_restore() {
    // About what one thread decodes in a second, in bytes of state.
    constexpr double kTypicalDecodingRate = 150e6;

    const Range wanted{n_held_, found_.hit.length()};
    const DecodingWork work = decoding_work(target_.engine, found_.hit.match, wanted);
    const double seconds = restore_->decode_seconds();
    if (restore_->is_complete()) {
        services_.costs.note_restore(wanted.size(), work, seconds);
        restore_seconds_ += seconds;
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

// The target has all that it will get from the store.
Request::Phase Request::finish_target() {
    n_after_restore_ = n_held_;

    Outcome outcome;
    outcome.n_prompt = prompt_.size();
    outcome.n_held = n_at_start_;
    if (n_held_ > n_at_start_) {
        outcome.n_restored = n_held_ - n_at_start_;
        const double prefill_seconds = static_cast<double>(outcome.n_restored) * services_.costs.measured().prefill;
        outcome.seconds_saved = std::max(0.0, prefill_seconds - restore_seconds_);
    }
    services_.access_log.add_request(outcome, found_.hit);

    if (needs_checkpoints() && !prompt_.empty()) {
        stops_ = plan_checkpoints(prompt_, n_held_, found_, target_.engine.sizes(), services_);
    }
    return draft_ ? Phase::look_up_draft : Phase::look_up_edit;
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
        return Phase::look_up_edit;
    }
    start_restore(*draft_, stored_prefix(draft_->cache, found->hit, prompt_, draft_->engine, draft_->id, n_in_draft));
    return Phase::restore_draft;
}

Request::Phase Request::restore_draft(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::restore_draft;
    }
    restore_.reset();
    return Phase::look_up_edit;
}

// A draft model that lags behind the target would fail the host's next batch, and an empty one drafts blind.
Request::Phase Request::catch_up_draft(const Deadline &deadline) {
    if (!draft_) {
        return Phase::prefill;
    }
    size_t n_in_draft = draft_->truncate(n_held_);
    if (draft_->reads_target) {
        // This kind cannot run alone. EAGLE may lag by a token, but only after the host's own batch.
        const size_t allowed_lag = n_after_restore_ == n_at_start_ ? 1 : 0;
        if (n_in_draft + allowed_lag < n_held_) {
            draft_->truncate(0);
        }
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

// ---- Reuse after an edit ----

bool Request::may_reuse_edit() const {
    const bool is_lossy = options().level == Level::high || options().level == Level::compact;
    return reuse_edits_ && is_lossy && n_before_edit_ == kAll && !needs_checkpoints() && !draft_reads_target();
}

Request::Phase Request::look_up_edit(const Deadline &deadline) {
    if (!may_reuse_edit()) {
        return Phase::catch_up_draft;
    }
    if (!edit_lookup_) {
        const auto find = [cache = target_.cache, prompt = prompt_, n_held = n_held_] {
            return find_edit(*cache, prompt, n_held);
        };
        edit_lookup_.emplace(services_.reads, services_.costs.read_timeout(prompt_.size() - n_held_), find);
    }
    if (!edit_lookup_->wait(deadline)) {
        return Phase::look_up_edit;
    }
    edit_ = edit_lookup_->get();
    if (edit_) {
        stops_ = {edit_->reused.first};
    }
    return Phase::catch_up_draft;
}

Request::Phase Request::splice_edit(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::splice_edit;
    }
    n_held_ = restore_->n_held();
    if (n_held_ > edit_->reused.first) {
        n_before_edit_ = edit_->reused.first;
        services_.access_log.add_edit(edit_->original, n_held_ - n_before_edit_);
    }
    restore_.reset();
    edit_.reset();
    return Phase::catch_up_draft;
}

// ---- Stops in the prefill ----

Request::Phase Request::handle_stop(const Deadline &deadline) {
    stops_.erase(n_held_);
    if (edit_) {
        start_restore(target_, reused_after_edit(target_.cache, *edit_, prompt_, target_.engine, target_.id));
        return Phase::splice_edit;
    }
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

void Request::save(const Tokens &tokens) {
    if (restore_) {
        return;
    }
    const Tokens exact = prefix_of(tokens, n_before_edit_);
    const Deadline unlimited(-1);
    // The draft model goes first, since the target's KV may be predicted from it.
    if (draft_) {
        save_sequence(*draft_, exact, unlimited);
    }
    save_sequence(target_, exact, unlimited);
}

void Request::save_sequence(CachedSequence &sequence, const Tokens &tokens, const Deadline &deadline) {
    Save save;
    if (sequence.engine.starts_at_zero(sequence.id)) {
        save.tokens = prefix_of(tokens, sequence.length());
    }
    save.n_prompt = common_prefix(prompt_.tokens, save.tokens);
    save.message_ends = services_.message_ends;
    if (needs_checkpoints()) {
        save.last_user_end = services_.last_user_end(save.tokens);
    }
    for (Checkpoint &checkpoint : std::exchange(sequence.checkpoints, {})) {
        if (checkpoint.position <= save.n_prompt) {
            save.checkpoints.push_back(std::move(checkpoint));
        }
    }
    save.can_calibrate = !sequence.reads_target;
    if (options().predictor == Predictor::draft && draft_ && &sequence == &target_) {
        save.draft_cache = draft_->cache;
    }
    queue_save(
        std::move(save), sequence, services_, [this](size_t n_new) { return save_wait_seconds(n_new); }, deadline);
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
