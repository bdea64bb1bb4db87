#include "session/request.h"

#include "base/log.h"

namespace kvseq {
namespace {

constexpr double kUsualSpeedup = 15; // of restoring over prefill, until both are measured
constexpr double kNegligibleSeconds = 0.005;
constexpr size_t kLeastFork = 16; // tokens that a checkpoint at a fork must save
constexpr size_t kCatchUpTokens = 128;
constexpr int kMostRestores = 3; // each but the first goes around a bad record

// How far before a prompt's end llama-server takes the earlier of its two last checkpoints.
size_t server_checkpoint_offset(const llama_context *context) {
    constexpr size_t kLastOffset = 4;
    return std::min<size_t>(libllama().llama_n_batch(context), libllama().llama_n_ubatch(context) + kLastOffset);
}

} // namespace

Request::Request(Ledger &ledger, std::vector<Track> tracks, int32_t sequence, Tokens prompt, size_t n_held,
                 size_t n_exact, bool reuse_edits)
    : ledger_(ledger), tracks_(std::move(tracks)), sequence_(sequence), prompt_(std::move(prompt)),
      reuse_edits_(reuse_edits),
      n_ready_(tracks_[0].memory->keep(sequence, reuse_edits ? n_held : std::min(n_held, n_exact))),
      n_exact_(n_ready_ > n_exact ? n_exact : SIZE_MAX), n_first_held_(n_ready_) {
    if (tracks_.size() > 1) {
        tracks_[1].memory->keep(sequence, n_ready_);
    }
}

bool Request::worth_restoring(size_t n_stored) {
    if (n_stored <= n_ready_ || n_exact_ != SIZE_MAX) {
        return false;
    }
    const auto gained = static_cast<double>(n_stored - n_ready_);
    const double work = Restore::cost(*tracks_[0].memory, n_stored, n_ready_);
    if (ledger_.prefill_cost == 0 || ledger_.restore_cost == 0) {
        return gained * kUsualSpeedup >= work;
    }
    if (work * ledger_.restore_cost <= gained * ledger_.prefill_cost + kNegligibleSeconds) {
        return true;
    }
    ledger_.restore_cost *= n_ready_ ? 1 : 0.5; // one slow restore must not rule out all later ones
    return false;
}

void Request::visit(const CacheHit &found, std::map<std::string, double> add) {
    const std::vector<store::Link> &path = found.replayed.empty() ? found.match.path : found.replayed;
    store::Visit &noted = ledger_.visits.emplace_back(store::Visit{path, std::move(add), {}});
    if (const auto &row = found.checkpoint) {
        noted.path.push_back({row->id, {}, {}, row->level, row->begin, row->begin});
    }
}

Lookup::Question Request::question() const {
    const size_t room = std::min<size_t>(prompt_.size(), libllama().llama_n_ctx_seq(tracks_[0].memory->context));
    const Track &last = tracks_.back();
    return {cache(), last.reads_target ? last.cache : nullptr, first_of(prompt_, room ? room - 1 : 0), n_ready_};
}

Request::Phase Request::find_target(const Deadline &deadline) {
    if (!lookup_) {
        lookup_.emplace(ledger_, question(), n_restores_ == 0 ? prompt_ : Tokens());
    }
    std::optional<CacheHit> found = lookup_->step(deadline);
    if (!found) {
        return Phase::find_target;
    }
    n_pending_ = lookup_->n_pending();
    lookup_.reset();
    const bool is_new = n_restores_ == 0 || found->last_record() != found_.last_record();
    found_ = std::move(*found);
    if (is_new && worth_restoring(found_.length())) {
        Memory &memory = *tracks_[0].memory;
        if (deadline.is_unlimited() && memory.probe.layout) { // so that it holds one large state at a time
            ledger_.queue.make_room(found_.length() * memory.probe.layout->shape.token_bytes(),
                                    room_patience(found_.length() - n_ready_) / 2);
        }
        ++n_restores_;
        restore_.emplace(ledger_, cache()->resources, memory, sequence_,
                         stored_prefix(cache(), found_, prompt_, n_ready_, sequence_));
    }
    return Phase::restore_target;
}

bool Request::is_restored(const Deadline &deadline) {
    const Restore::State state = restore_ ? restore_->step(deadline) : Restore::State::done;
    needs_room_ = state == Restore::State::needs_room;
    return state == Restore::State::done;
}

Request::Phase Request::restore_target(const Deadline &deadline) {
    if (!is_restored(deadline)) {
        return Phase::restore_target;
    }
    if (restore_) {
        const size_t n_held = std::exchange(n_ready_, restore_->n_ready());
        if (const double cost = restore_->seconds_per_token(); cost > 0) {
            ledger_.restore_cost = n_ready_ - n_held >= kLeastTimedTokens ? cost : ledger_.restore_cost;
            restore_seconds_ += cost * Restore::cost(*tracks_[0].memory, n_ready_, n_held);
        }
        const bool tries_again = restore_->met_bad_record() && n_restores_ < kMostRestores;
        restore_.reset();
        if (tries_again) {
            return Phase::find_target;
        }
    }
    n_old_ = n_ready_;
    count_outcome();
    plan_checkpoints();
    return tracks_.size() > 1 ? Phase::find_draft : Phase::find_edit;
}

void Request::count_outcome() {
    if (n_ready_ > n_first_held_) {
        const auto gained = static_cast<double>(n_ready_ - n_first_held_);
        const double saved = std::max(0.0, gained * ledger_.prefill_cost - restore_seconds_);
        visit(found_, {{"hits", 1}, {"tokens_restored", gained}, {"seconds_saved", saved}});
    } else if (!prompt_.empty()) {
        visit(found_, {{"misses", n_first_held_ * 2 + 1 < prompt_.size()}}); // otherwise the context had most of it
    }
}

Request::Phase Request::find_draft(const Deadline &deadline) {
    const Track &draft = tracks_[1];
    const size_t n_drafted = draft.memory->keep(sequence_, n_ready_);
    if (!lookup_) {
        lookup_.emplace(ledger_, Lookup::Question{draft.cache, nullptr, first_of(prompt_, n_ready_), n_drafted});
    }
    const std::optional<CacheHit> found = lookup_->step(deadline);
    if (!found) {
        return Phase::find_draft;
    }
    lookup_.reset();
    visit(*found);
    if (found->length() > n_drafted && n_ready_ > n_first_held_) {
        restore_.emplace(ledger_, cache()->resources, *draft.memory, sequence_,
                         stored_prefix(draft.cache, *found, prompt_, n_drafted, sequence_));
    }
    return Phase::restore_draft;
}

Request::Phase Request::restore_draft(const Deadline &deadline) {
    if (!is_restored(deadline)) {
        return Phase::restore_draft;
    }
    restore_.reset();
    return Phase::find_edit;
}

Request::Phase Request::find_edit(const Deadline &deadline) {
    const Level level = cache()->resources.settings.level;
    if (!reuse_edits_ || n_exact_ != SIZE_MAX || (level != Level::high && level != Level::compact) ||
        needs_checkpoints() || tracks_.back().reads_target) {
        return Phase::catch_up;
    }
    if (!edit_search_) {
        edit_search_.emplace(
            ledger_.reads, ledger_.patience(prompt_.size() - n_ready_),
            [place = cache(), prompt = prompt_, n_held = n_ready_] { return Edit::find(*place, prompt, n_held); });
    }
    if (!edit_search_->wait(deadline)) {
        return Phase::find_edit;
    }
    edit_ = edit_search_->get();
    if (edit_) {
        stops_ = {edit_->stop};
    }
    return Phase::catch_up;
}

Request::Phase Request::splice(const Deadline &deadline) {
    if (!is_restored(deadline)) {
        return Phase::splice;
    }
    n_ready_ = restore_->n_ready();
    if (n_ready_ > edit_->stop) {
        n_exact_ = edit_->stop;
        visit({edit_->base}, {{"tokens_restored", n_ready_ - edit_->stop}});
    }
    restore_.reset();
    edit_.reset();
    return Phase::catch_up;
}

// A draft that is shorter than the target would fail the host's next batch, and an empty one drafts blind.
Request::Phase Request::catch_up(const Deadline &deadline) {
    if (tracks_.size() < 2) {
        return Phase::prefill;
    }
    Memory &draft = *tracks_[1].memory;
    size_t first = draft.keep(sequence_, n_ready_);
    if (tracks_[1].reads_target) {
        // EAGLE leaves its last position for the next batch, but only the host's own batches can be picked up there.
        draft.keep(sequence_, first + (n_old_ == n_first_held_) < n_ready_ ? 0 : first);
        return Phase::prefill;
    }
    while (first < n_ready_) {
        Batch batch(draft.context);
        const size_t last =
            std::min(n_ready_, first + std::min<size_t>(kCatchUpTokens, libllama().llama_n_batch(draft.context)));
        for (; first < last; ++first) {
            batch.add(sequence_, prompt_[first], static_cast<int32_t>(first), false);
        }
        batch.evaluate();
        if (!deadline.is_unlimited()) {
            break;
        }
    }
    return first == n_ready_ ? Phase::prefill : Phase::catch_up;
}

bool Request::needs_checkpoints() const {
    const auto has_rest = [](const Track &track) { return track.memory->probe.rest != CheckpointKind::none; };
    return cache()->resources.settings.level != Level::replay && std::any_of(tracks_.begin(), tracks_.end(), has_rest);
}

// Checkpoints go where later prompts are likely to leave this one: after the system prompt and the user's last
// message, before the last message, before the answer, where this one left the trie, and before its last token.
// One more goes where llama-server puts its own for an edit near the end, since a restore would skip that one.
void Request::plan_checkpoints() {
    if (!needs_checkpoints() || prompt_.empty()) {
        return;
    }
    const Tokens restorable = first_of(prompt_, prompt_.size() - 1);
    std::vector<size_t> ends = ledger_.messages.ends(restorable);
    if (ends.size() > 3) {
        ends.erase(ends.begin() + 1, ends.end() - 2);
    }
    stops_ = {ends.begin(), ends.end()};
    const size_t fork = std::max<size_t>(found_.n_known, n_pending_);
    stops_.insert({restorable.size(), ledger_.messages.last_user_end(restorable),
                   fork >= found_.length() + kLeastFork ? fork : 0});
    if (const size_t offset = server_checkpoint_offset(tracks_[0].memory->context); offset < prompt_.size()) {
        stops_.insert(prompt_.size() - offset);
    }
    // A pending save brings its own checkpoints.
    stops_.erase(stops_.begin(), stops_.lower_bound(std::max({n_ready_, found_.length() + 1, n_pending_})));
}

void Request::stop_here(const Deadline &deadline) {
    if (edit_) {
        Memory &memory = *tracks_[0].memory;
        restore_.emplace(ledger_, cache()->resources, memory, sequence_,
                         edit_->splice(cache(), memory, sequence_, prompt_));
        phase_ = Phase::splice;
        return;
    }
    for (Track &track : tracks_) {
        if (track.memory->probe.rest == CheckpointKind::partial && track.memory->length(sequence_) == n_ready_) {
            track.checkpoints.push_back({static_cast<uint32_t>(n_ready_), track.memory->copy_rest(sequence_)});
        } else if (track.memory->probe.rest == CheckpointKind::whole) {
            save_track(track, first_of(prompt_, n_ready_), deadline); // too large to keep several of
        }
    }
}

Request::Phase Request::step(const Deadline &deadline) {
    switch (phase_) {
    case Phase::find_target:
        return find_target(deadline);
    case Phase::restore_target:
        return restore_target(deadline);
    case Phase::find_draft:
        return find_draft(deadline);
    case Phase::restore_draft:
        return restore_draft(deadline);
    case Phase::find_edit:
        return find_edit(deadline);
    case Phase::splice:
        return splice(deadline);
    case Phase::catch_up:
        return catch_up(deadline);
    case Phase::prefill:
        break;
    }
    return Phase::prefill;
}

// After a failure at any point: leaves sequences from which the host can prefill.
void Request::recover() {
    n_ready_ = tracks_[0].memory->keep(sequence_, restore_ ? 0 : n_ready_);
    if (tracks_.size() > 1 && tracks_[1].memory->keep(sequence_, n_ready_) + tracks_[1].reads_target < n_ready_) {
        tracks_[1].memory->keep(sequence_, 0);
    }
    restore_.reset();
    edit_.reset();
    phase_ = Phase::prefill;
}

kvseq_step Request::advance(size_t n_held, double seconds) {
    const Deadline deadline(seconds);
    if (phase_ == Phase::prefill) {
        if (n_held > prompt_.size()) {
            fail(KVSEQ_ERR_ARGUMENT, "more tokens are held than the prompt has");
        }
        n_ready_ = n_held;
    }
    while (phase_ != Phase::prefill || stops_.count(n_ready_)) {
        try {
            if (phase_ == Phase::prefill) {
                stops_.erase(n_ready_);
                stop_here(deadline);
                continue;
            }
            const Phase before = phase_;
            phase_ = step(deadline);
            if (phase_ == before && !deadline.is_unlimited()) {
                return {n_ready_, std::min(n_ready_, n_exact_), n_ready_, 1, needs_room_};
            }
        } catch (const std::exception &error) {
            cache()->resources.store.complain(join("not restored: ", error.what()));
            recover();
        }
    }
    const auto stop = stops_.upper_bound(n_ready_);
    return {n_ready_, std::min(n_ready_, n_exact_), stop == stops_.end() ? prompt_.size() : *stop, 0, 0};
}

// How long to wait for earlier saves to make room, for the sake of that many tokens. A host with ranged access has
// other requests, which would wait too and gain nothing.
double Request::room_patience(size_t n_tokens) const {
    const bool is_futile = tracks_[0].memory->probe.is_ranged || cache()->resources.store.lock().is_stuck();
    return is_futile ? 0 : ledger_.prefill_seconds(n_tokens);
}

// It only spares copying what is stored, so if the store does not tell in time, nothing counts as stored.
CacheHit Request::stored_part(const Track &track, const Tokens &tokens, const Deadline &deadline) {
    TimedRead<CacheHit> read(ledger_.reads, kLeastPatience,
                             [place = track.cache, tokens] { return place->lookup(tokens); });
    try {
        return read.wait(deadline) ? read.get() : CacheHit();
    } catch (const std::exception &) {
        return {};
    }
}

void Request::save_track(Track &track, const Tokens &tokens, const Deadline &deadline) {
    const Memory &memory = *track.memory;
    const PrefixCache &place = *track.cache;
    const auto save = std::make_shared<Save>();
    save->tokens = first_of(tokens, memory.is_whole(sequence_) ? memory.length(sequence_) : 0);
    save->message_ends = ledger_.messages.end_tokens();
    save->last_user_end = needs_checkpoints() ? ledger_.messages.last_user_end(save->tokens) : 0;
    save->n_prompt = common_prefix(prompt_, save->tokens);
    save->can_calibrate = !track.reads_target;
    if (place.resources.settings.predictor == Predictor::draft && &track != &tracks_.back()) {
        save->draft = tracks_.back().cache;
    }
    const size_t n_tokens = save->tokens.size();
    for (Checkpoint &checkpoint : std::exchange(track.checkpoints, {})) {
        if (checkpoint.position <= save->n_prompt) {
            save->checkpoints.push_back(std::move(checkpoint));
        }
    }

    // Pending first: a save that ends in between is then seen twice, and not missed.
    const size_t n_pending = ledger_.queue.pending_prefix(&place, save->tokens);
    const CacheHit found = stored_part(track, save->tokens, deadline);
    const bool holds_kv = place.resources.settings.level != Level::replay;
    const bool needs_rest = holds_kv && memory.probe.rest != CheckpointKind::none && found.length() < n_tokens &&
                            memory.length(sequence_) == n_tokens;
    if (found.n_known == n_tokens && !needs_rest && save->checkpoints.empty()) {
        return;
    }
    const bool ranged = memory.probe.is_ranged;
    const size_t first = std::max(found.n_known, ranged ? n_pending : 0);
    const bool needs_attention = holds_kv && memory.probe.layout && first < n_tokens;
    const bool is_replaceable = !ranged && needs_attention && memory.probe.rest == CheckpointKind::none;
    const size_t bytes = !holds_kv ? 0
                         : ranged  ? (n_tokens - first) * memory.probe.layout->shape.token_bytes()
                                   : libllama().llama_state_seq_get_size_ext(memory.context, sequence_, 0);
    const double patience = std::min(room_patience(n_tokens - std::max(found.length(), n_pending)), deadline.left());
    if (!ledger_.queue.make_room(bytes, patience, is_replaceable ? &place : nullptr, save->tokens)) {
        place.resources.store.complain("not stored: earlier saves are still being written");
        return;
    }
    if (needs_attention) {
        save->attention = memory.copy(sequence_, first, n_tokens);
    }
    if (needs_rest) {
        save->checkpoints.push_back({static_cast<uint32_t>(n_tokens), memory.copy_rest(sequence_)});
    }
    const auto write = [cache = track.cache, save](const std::atomic<bool> &stop) { write_save(*cache, *save, stop); };
    ledger_.queue.push({write, &place, save->tokens, save->bytes(), is_replaceable});
}

void Request::save(const Tokens &tokens) {
    for (auto track = tracks_.rbegin(); track != tracks_.rend() && !restore_;
         ++track) { // the target may read the draft
        save_track(*track, first_of(tokens, n_exact_), Deadline(-1));
    }
}

} // namespace kvseq
