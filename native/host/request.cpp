#include "host/request.h"

#include "base/log.h"
#include "host/fetch.h"

namespace kvseq::host {
namespace {

constexpr double kUsualSpeedup = 15; // of restoring over prefill, until both are measured
constexpr double kNegligibleSeconds = 0.005;
constexpr size_t kLeastFork = 16; // tokens that a checkpoint at a fork must save
constexpr size_t kCatchUpTokens = 128;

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

void Request::visit(const Found &found, std::map<std::string, double> add) {
    const std::vector<store::Link> &path = found.replayed.empty() ? found.match.path : found.replayed;
    store::Visit &noted = ledger_.visits.emplace_back(store::Visit{path, std::move(add), {}});
    if (const auto &row = found.checkpoint) {
        noted.path.push_back({row->id, {}, {}, row->level, row->begin, row->begin});
    }
}

bool Request::fetch(double seconds) {
    const auto is_done = [](const std::shared_future<void> &fetch, double patience) {
        return fetch.wait_for(std::chrono::duration<double>(patience)) == std::future_status::ready;
    };
    if (!fetch_.valid()) {
        const Library &library = shelf()->library;
        if (!may_fetch(library, prompt_, n_ready_)) {
            return true;
        }
        const size_t n_stored = std::max(
            {n_ready_, shelf()->lookup(prompt_).length(), ledger_.queue.pending_prefix(shelf().get(), prompt_)});
        if (!may_fetch(library, prompt_, n_stored)) {
            return true;
        }
        ledger_.fetches.remove_if([&](const auto &earlier) { return is_done(earlier, 0); });
        fetch_ =
            ledger_.fetches.emplace_back(std::async(std::launch::async, [place = shelf(), prompt = prompt_, n_stored] {
                fetch_for(*place, prompt, n_stored);
            }));
    }
    if (seconds < 0) {
        fetch_.wait();
    }
    return is_done(fetch_, std::max(seconds, 0.0));
}

bool Request::start_target(double seconds) {
    const size_t room = std::min<size_t>(prompt_.size(), api().llama_n_ctx_seq(tracks_[0].memory->context));
    Tokens tokens = first_of(prompt_, room ? room - 1 : 0);
    for (const Track &track : tracks_) { // a save under way is far sooner done than prefilling what it holds
        if (!ledger_.queue.wait_for(track.shelf.get(), tokens, n_ready_ + kLeastTimedTokens, seconds)) {
            return false;
        }
    }
    if (tracks_.size() > 1 && tracks_[1].reads_target) { // only a prefill of the target can fill such a draft's gaps
        tokens.resize(tracks_[1].shelf->lookup(tokens).length());
    }
    found_ = shelf()->lookup(tokens);
    if (worth_restoring(found_.length())) {
        const auto &layout = tracks_[0].memory->probe.layout;
        if (seconds < 0 && layout) {
            ledger_.queue.make_room(found_.length() * layout->shape.token_bytes());
        }
        restore_.emplace(shelf(), *tracks_[0].memory, sequence_, prompt_, found_, n_ready_);
    }
    return true;
}

bool Request::is_restored(double seconds) {
    const Restore::State state = restore_ ? restore_->step(seconds) : Restore::State::done;
    needs_room_ = state == Restore::State::needs_room;
    return state == Restore::State::done;
}

bool Request::finish_target(double seconds) {
    if (!is_restored(seconds)) {
        return false;
    }
    const size_t n_held = std::exchange(n_ready_, restore_ ? restore_->n_ready() : n_ready_);
    if (n_ready_ > n_held) {
        const double cost = restore_->seconds_per_token(), gained = static_cast<double>(n_ready_ - n_held);
        ledger_.restore_cost = gained >= kLeastTimedTokens && cost > 0 ? cost : ledger_.restore_cost;
        const double saved = gained * ledger_.prefill_cost - cost * Restore::cost(*tracks_[0].memory, n_ready_, n_held);
        visit(found_, {{"hits", 1}, {"tokens_restored", gained}, {"seconds_saved", std::max(0.0, saved)}});
    } else if (!prompt_.empty()) {
        visit(found_, {{"misses", n_held * 2 + 1 < prompt_.size()}}); // otherwise the context itself had most of it
    }
    restore_.reset();
    n_old_ = n_ready_;
    plan_stops();

    if (tracks_.size() > 1) {
        const Track &draft = tracks_[1];
        const size_t n_drafted = draft.memory->keep(sequence_, n_ready_);
        const Found found = draft.shelf->lookup(first_of(prompt_, n_ready_));
        visit(found);
        if (found.length() > n_drafted && n_ready_ > n_held) {
            restore_.emplace(draft.shelf, *draft.memory, sequence_, prompt_, found, n_drafted);
        }
    }
    return true;
}

bool Request::finish_draft(double seconds) {
    if (!is_restored(seconds)) {
        return false;
    }
    restore_.reset();
    return true;
}

// A draft that is shorter than the target would fail the host's next batch, and an empty one drafts blind.
bool Request::catch_up(double seconds) {
    if (tracks_.size() < 2) {
        return true;
    }
    Memory &draft = *tracks_[1].memory;
    size_t first = draft.keep(sequence_, n_ready_);
    if (tracks_[1].reads_target) {
        // EAGLE leaves its last position for the next batch, but only the host's own batches can be picked up there.
        draft.keep(sequence_, first + (n_old_ == n_first_held_) < n_ready_ ? 0 : first);
        return true;
    }
    while (first < n_ready_) {
        Batch batch(draft.context);
        const size_t last =
            std::min(n_ready_, first + std::min<size_t>(kCatchUpTokens, api().llama_n_batch(draft.context)));
        for (; first < last; ++first) {
            batch.add(sequence_, prompt_[first], static_cast<int32_t>(first), false);
        }
        batch.evaluate();
        if (seconds >= 0) {
            break;
        }
    }
    return first == n_ready_;
}

// Checkpoints go where later prompts are likely to leave this one: after the system prompt, before the last
// message, before the answer, where this one left the trie, and before its last token.
void Request::plan_stops() {
    const Level level = shelf()->library.settings.level;
    const auto needs_them = [](const Track &track) { return track.memory->probe.rest != Rest::none; };
    if (level != Level::replay && !prompt_.empty() && std::any_of(tracks_.begin(), tracks_.end(), needs_them)) {
        std::vector<size_t> ends;
        for (size_t i = 0; i + 1 < prompt_.size(); ++i) {
            if (ledger_.message_ends.count(prompt_[i])) {
                ends.push_back(i + 1);
            }
        }
        if (ends.size() > 3) {
            ends.erase(ends.begin() + 1, ends.end() - 2);
        }
        stops_ = {ends.begin(), ends.end()};
        stops_.insert({prompt_.size() - 1, found_.n_known >= found_.length() + kLeastFork ? found_.n_known : 0});
        stops_.erase(stops_.begin(), stops_.lower_bound(std::max(n_ready_, found_.length() + 1)));
    } else if (reuse_edits_ && n_exact_ == SIZE_MAX && (level == Level::high || level == Level::compact) &&
               !tracks_.back().reads_target) {
        edit_ = Edit::find(*shelf(), prompt_, n_ready_);
        if (edit_) {
            stops_ = {edit_->stop};
        }
    }
}

void Request::stop_here() {
    if (const auto edit = std::exchange(edit_, std::nullopt)) {
        n_ready_ = edit->splice(*shelf(), *tracks_[0].memory, sequence_, prompt_);
        if (n_ready_ > edit->stop) {
            n_exact_ = edit->stop;
            visit({edit->base}, {{"tokens_restored", n_ready_ - edit->stop}});
        }
        phase_ = Phase::catching_up;
        return;
    }
    for (Track &track : tracks_) {
        if (track.memory->probe.rest == Rest::partial && track.memory->length(sequence_) == n_ready_) {
            track.checkpoints.push_back({static_cast<uint32_t>(n_ready_), track.memory->copy_rest(sequence_)});
        } else if (track.memory->probe.rest == Rest::whole) {
            save_track(track, first_of(prompt_, n_ready_)); // too large to keep several of
        }
    }
}

kvseq_step Request::advance(size_t n_held, double seconds) {
    if (phase_ == Phase::prefill) {
        if (n_held > prompt_.size()) {
            fail(KVSEQ_ERR_ARGUMENT, "more tokens are held than the prompt has");
        }
        n_ready_ = n_held;
    }
    static constexpr std::array kSteps{&Request::fetch, &Request::start_target, &Request::finish_target,
                                       &Request::finish_draft, &Request::catch_up};
    while (phase_ != Phase::prefill || stops_.count(n_ready_)) {
        try {
            if (phase_ == Phase::prefill) {
                stops_.erase(n_ready_);
                stop_here();
            } else if ((this->*kSteps.at(static_cast<size_t>(phase_)))(seconds)) {
                phase_ = static_cast<Phase>(static_cast<size_t>(phase_) + 1);
            } else {
                return {n_ready_, std::min(n_ready_, n_exact_), n_ready_, 1, needs_room_};
            }
        } catch (const std::exception &error) {
            warn("not restored: ", error.what());
            n_ready_ = tracks_[0].memory->keep(sequence_, restore_ ? 0 : n_ready_);
            if (tracks_.size() > 1 &&
                tracks_[1].memory->keep(sequence_, n_ready_) + tracks_[1].reads_target < n_ready_) {
                tracks_[1].memory->keep(sequence_, 0);
            }
            restore_.reset();
            phase_ = Phase::prefill;
        }
    }
    const auto stop = stops_.upper_bound(n_ready_);
    return {n_ready_, std::min(n_ready_, n_exact_), stop == stops_.end() ? prompt_.size() : *stop, 0, 0};
}

void Request::save_track(Track &track, const Tokens &tokens) {
    const Memory &memory = *track.memory;
    const Shelf &place = *track.shelf;
    const auto save = std::make_shared<Save>();
    save->tokens = first_of(tokens, memory.is_whole(sequence_) ? memory.length(sequence_) : 0);
    save->message_ends = ledger_.message_ends;
    save->n_prompt = common_prefix(prompt_, save->tokens);
    save->can_calibrate = !track.reads_target;
    if (place.library.settings.predictor == Predictor::draft && &track != &tracks_.back()) {
        save->draft = tracks_.back().shelf;
    }
    const size_t n_tokens = save->tokens.size();
    for (Checkpoint &checkpoint : std::exchange(track.checkpoints, {})) {
        if (checkpoint.position <= save->n_prompt) {
            save->checkpoints.push_back(std::move(checkpoint));
        }
    }

    const Found found = place.lookup(save->tokens);
    const bool holds_kv = place.library.settings.level != Level::replay;
    const bool needs_rest = holds_kv && memory.probe.rest != Rest::none && found.length() < n_tokens &&
                            memory.length(sequence_) == n_tokens;
    if (found.n_known == n_tokens && !needs_rest && save->checkpoints.empty()) {
        return;
    }
    const bool ranged = memory.probe.is_ranged;
    const size_t first = std::max(found.n_known, ranged ? ledger_.queue.pending_prefix(&place, save->tokens) : 0);
    const bool needs_attention = holds_kv && memory.probe.layout && first < n_tokens;
    const bool is_replaceable = !ranged && needs_attention && memory.probe.rest == Rest::none;
    const size_t bytes = !holds_kv ? 0
                         : ranged  ? (n_tokens - first) * memory.probe.layout->shape.token_bytes()
                                   : api().llama_state_seq_get_size_ext(memory.context, sequence_, 0);
    ledger_.queue.make_room(bytes, is_replaceable ? &place : nullptr, save->tokens);
    if (needs_attention) {
        save->attention = memory.copy(sequence_, first, n_tokens);
    }
    if (needs_rest) {
        save->checkpoints.push_back({static_cast<uint32_t>(n_tokens), memory.copy_rest(sequence_)});
    }
    const auto write = [shelf = track.shelf, save](const std::atomic<bool> &stop) { write_save(*shelf, *save, stop); };
    ledger_.queue.push({write, &place, save->tokens, save->bytes(), is_replaceable});
}

void Request::save(const Tokens &tokens) {
    for (auto track = tracks_.rbegin(); track != tracks_.rend() && !restore_;
         ++track) { // the target may read the draft
        save_track(*track, first_of(tokens, n_exact_));
    }
}

} // namespace kvseq::host
