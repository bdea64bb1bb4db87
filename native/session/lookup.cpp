#include "session/lookup.h"

#include "base/clock.h"
#include "cache/restore_limit.h"
#include "remote/fetch.h"

namespace kvseq {
namespace {

size_t count_missing(const Lookup::Query &query) {
    return query.tokens.size() - std::min(query.tokens.size(), query.n_held);
}

// Runs on another thread.
Lookup::Result look_up(const Lookup::Query &query) {
    size_t n_usable = query.tokens.size();
    if (query.dependent_draft_cache) {
        n_usable = query.dependent_draft_cache->lookup(query.tokens).length();
    }
    const Tokens usable = prefix_of(query.tokens, n_usable);
    CacheHit hit = query.cache->lookup(usable);
    if (query.n_prompt) {
        hit.limit = restore_limit(query.cache->store(), hit.match, *query.n_prompt);
    }
    return {hit, Fork::of(*query.cache, usable, hit), hit.match.met_unreadable};
}

} // namespace

Lookup::Lookup(SessionServices &services, Query query) : Lookup(services, std::move(query), Prompt()) {}

Lookup::Lookup(SessionServices &services, Query query, Prompt prompt)
    : services_(services), query_(std::move(query)), prompt_(std::move(prompt)),
      n_pending_(services.saves.pending_prefix(query_.cache.get(), query_.tokens)),
      has_pending_fork_(services.saves.has_pending_fork(query_.cache.get(), query_.tokens, n_pending_)),
      timeout_(services.costs.read_timeout(count_missing(query_))),
      phase_(prompt_.empty() ? Phase::last_read : Phase::first_read) {
    start_read();
}

std::optional<Lookup::Result> Lookup::step(const Deadline &deadline) {
    if (phase_ == Phase::first_read && read_->wait(deadline)) {
        first_ = take_read();
        start_fetch();
        phase_ = Phase::fetching;
    }
    if (phase_ == Phase::fetching && wait_for_fetch(deadline)) {
        phase_ = Phase::waiting_for_save;
    }
    if (phase_ == Phase::waiting_for_save && wait_for_save(deadline)) {
        const bool may_have_grown = fetch_ || save_timeout_;
        if (!may_have_grown) {
            return first_;
        }
        start_read();
        phase_ = Phase::last_read;
    }
    if (phase_ == Phase::last_read && read_->wait(deadline)) {
        return take_read();
    }
    return std::nullopt;
}

void Lookup::start_read() {
    const double timeout = std::max(timeout_.left(), kMinReadTimeout);
    read_.emplace(services_.reads, timeout, [query = query_] { return look_up(query); });
}

Lookup::Result Lookup::take_read() {
    Result result;
    try {
        result = read_->get();
    } catch (const std::exception &error) {
        store().warn_once(join("not restored: ", error.what()));
        result.has_failed = true;
    }
    result.n_pending = n_pending_;
    // The prompt may leave one whose save is still under way, and so has no records to name yet.
    if (has_pending_fork_ && n_pending_ > result.fork.position) {
        result.fork = {};
        result.fork.position = n_pending_;
    }
    result.fork.has_other_branch |= has_pending_fork_ && n_pending_ == result.fork.position;
    return result;
}

void Lookup::start_fetch() {
    if (services_.reads.is_stalled()) {
        return;
    }
    fetch_ = services_.fetches.start(query_.cache, prompt_, std::max(n_available(), n_pending_));
    if (!fetch_) {
        return;
    }
    double seconds = request_fetch_timeout(query_.cache->resources().store_options) + kMinReadTimeout;
    // The user may have chosen that timeout, so only a measured prefill cuts it short, and the probe's estimate does
    // not.
    if (services_.costs.measured().prefill > 0) {
        seconds = std::min(seconds, timeout_.left());
    }
    fetch_timeout_.emplace(seconds);
}

bool Lookup::wait_for_fetch(const Deadline &deadline) {
    if (!fetch_ || is_ready(*fetch_, std::min(deadline.left(), fetch_timeout_->left()))) {
        return true;
    }
    if (!fetch_timeout_->has_passed()) {
        return false;
    }
    services_.fetches.abandon(*fetch_);
    store().warn_once("not fetched: the shared store did not answer in time");
    return true;
}

bool Lookup::wait_for_save(const Deadline &deadline) {
    // A save is worth waiting for if it has more than is stored, and a good deal more than the sequence holds.
    const size_t n_worth_waiting = std::max(n_available() + 1, query_.n_held + kMinTimedTokens);
    if (n_pending_ < n_worth_waiting || store().lock().is_stuck()) {
        return true;
    }
    if (!save_timeout_) {
        save_timeout_.emplace(std::min(services_.costs.prefill_seconds(n_pending_ - n_available()), timeout_.left()));
    }
    const double seconds = std::min(deadline.left(), save_timeout_->left());
    return services_.saves.wait_until_pending_below(query_.cache.get(), query_.tokens, n_worth_waiting, seconds) ||
           save_timeout_->has_passed();
}

} // namespace kvseq
