#include "session/request.h"

#include "base/clock.h"
#include "cache/stored_prefix.h"
#include "session/checkpoint_plan.h"

#include <utility>

namespace kvseq {
namespace {

constexpr int kMaxRestores = 3; // each but the first goes around a bad record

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
    order_.reset();
    spans_.clear();
    checkpoint_stops_.erase(n_held_);
    outcome_.reason = reasons::kUnreadable;
    phase_ = Phase::prefill;
}

// ---- The target ----

Request::Phase Request::look_up_target(const Deadline &deadline) {
    if (!lookup_) {
        start_target_lookup();
        order_copy(n_held_, deadline);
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
    if (has_failed_before || has_copy_of(found_.hit.length()) || !decide_to_restore()) {
        return ask_for_copy(deadline);
    }
    order_copy(found_.hit.length(), deadline);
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
        order_.reset();
        own_prefill_ = services_.prefills.add(target_, prompt_, n_exact_);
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
        return start_splice();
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

} // namespace kvseq
