#include "session/lookup.h"

#include "remote/fetch.h"

namespace kvseq {
namespace {

// A failure is a warning, and finds nothing.
CacheHit found_by(TimedRead<CacheHit> &read, const CacheResources &resources) {
    try {
        return read.get();
    } catch (const std::exception &error) {
        resources.store.complain(join("not restored: ", error.what()));
        return {};
    }
}

} // namespace

Lookup::Lookup(Ledger &ledger, Question question, Tokens prompt)
    : ledger_(ledger), question_(std::move(question)), prompt_(std::move(prompt)), n_pending_(pending_prefix()),
      patience_(ledger.patience(question_.tokens.size() - std::min(question_.tokens.size(), question_.n_held))),
      phase_(prompt_.empty() ? Phase::reading_again : Phase::reading) {
    start_read();
}

size_t Lookup::pending_prefix() const { return ledger_.queue.pending_prefix(question_.cache.get(), question_.tokens); }

void Lookup::start_read() {
    read_.emplace(ledger_.reads, std::max(patience_.left(), kLeastPatience), [asked = question_] {
        const size_t most = asked.follower ? asked.follower->lookup(asked.tokens).length() : asked.tokens.size();
        return asked.cache->lookup(first_of(asked.tokens, most));
    });
}

void Lookup::start_fetch() {
    const CacheResources &resources = question_.cache->resources;
    const size_t n_known = std::max(n_stored(), n_pending_);
    const bool is_slow = ledger_.slow_fetch.valid() && !is_ready(ledger_.slow_fetch);
    if (is_slow || ledger_.reads.is_stalled() || !may_fetch(resources, prompt_, n_known)) {
        return;
    }
    ledger_.fetches.remove_if([](const auto &earlier) { return is_ready(earlier); });
    fetch_ = ledger_.fetches.emplace_back(resources.background.start(
        [cache = question_.cache, prompt = prompt_, n_known] { fetch_for(*cache, prompt, n_known); }));
    // The probe says too little to cut short a timeout that the user may have chosen.
    const double timeout = fetch_seconds(resources.settings) + kLeastPatience;
    fetch_patience_.emplace(ledger_.prefill_cost > 0 ? std::min(timeout, patience_.left()) : timeout);
}

bool Lookup::await_fetch(const Deadline &deadline) {
    if (!fetch_.valid() || is_ready(fetch_, std::min(deadline.left(), fetch_patience_->left()))) {
        return true;
    }
    if (!fetch_patience_->has_passed()) {
        return false;
    }
    ledger_.slow_fetch = fetch_; // it goes on, for the next prompt
    question_.cache->resources.store.complain("not fetched: the shared store did not answer in time");
    return true;
}

bool Lookup::await_save(const Deadline &deadline) {
    const size_t least = std::max(question_.n_held + kLeastTimedTokens, n_stored() + 1);
    if (n_pending_ < least || question_.cache->resources.store.lock().is_stuck()) {
        return true;
    }
    if (!save_patience_) {
        save_patience_.emplace(std::min(ledger_.prefill_seconds(n_pending_ - n_stored()), patience_.left()));
    }
    const double seconds = std::min(deadline.left(), save_patience_->left());
    return ledger_.queue.wait_for(question_.cache.get(), question_.tokens, least, seconds) ||
           save_patience_->has_passed();
}

std::optional<CacheHit> Lookup::step(const Deadline &deadline) {
    const CacheResources &resources = question_.cache->resources;
    if (phase_ == Phase::reading && read_->wait(deadline)) {
        found_ = found_by(*read_, resources);
        start_fetch();
        phase_ = Phase::fetching;
    }
    if (phase_ == Phase::fetching && await_fetch(deadline)) {
        phase_ = Phase::awaiting_save;
    }
    if (phase_ == Phase::awaiting_save && await_save(deadline)) {
        if (!fetch_.valid() && !save_patience_) {
            return found_;
        }
        start_read();
        phase_ = Phase::reading_again;
    }
    if (phase_ == Phase::reading_again && read_->wait(deadline)) {
        return found_by(*read_, resources);
    }
    return std::nullopt;
}

} // namespace kvseq
