#include "host/restore.h"

#include "base/log.h"
#include "codec/rest.h"
#include "host/values.h"

namespace kvseq::host {
namespace {

constexpr double kHistoryCost = 0.4;   // of a token that only serves for prediction
constexpr double kTurnSeconds = 0.005; // of appending, before other sequences get their turn

} // namespace

Restore::Restore(std::shared_ptr<const Shelf> shelf, Memory &memory, int32_t sequence, const Tokens &tokens,
                 Found found, size_t n_held)
    : shelf_(std::move(shelf)), memory_(memory), sequence_(sequence), tokens_(first_of(tokens, found.length())),
      found_(std::move(found)), n_held_(n_held), n_ready_(n_held), thread_([this] { produce(); }) {}

Restore::~Restore() {
    {
        const std::scoped_lock lock(mutex_);
        stopped_ = true;
    }
    changed_.notify_all();
    thread_.join();
}

double Restore::cost(const Memory &memory, size_t n_stored, size_t n_held) {
    const size_t first = memory.probe.is_ranged ? n_held : 0;
    return static_cast<double>(n_stored - first) + kHistoryCost * static_cast<double>(first % codec::kSegmentTokens);
}

double Restore::seconds_per_token() const {
    return n_ready_ == tokens_.size() ? decode_seconds_ / cost(memory_, n_ready_, n_held_) : 0;
}

void Restore::produce() {
    try {
        try {
            Pool pool(shelf_->library.settings.n_threads);
            decode_all(pool);
        } catch (const Error &error) {
            // Sound records that do not decode would fail every time, and keep good ones from being stored.
            if (error.status() == KVSEQ_ERR_FORMAT) {
                shelf_->library.store.erase(found_.match.path[0].id);
            }
            throw;
        }
    } catch (const std::exception &error) {
        warn("not restored: ", error.what());
    }
    const std::scoped_lock lock(mutex_);
    produced_ = true;
    changed_.notify_all();
}

Buffer<uint8_t> Restore::read_checkpoint(Pool &pool) const {
    Library &library = shelf_->library;
    const auto record = library.store.read(found_.checkpoint->id);
    if (!record || !shelf_->keeps(record->header.id, record->header.profile)) {
        return {};
    }
    return memory_.adapt_rest(
        codec::decode_rest(record->payload, tokens_, library.profiles.source(), &converter(), pool), sequence_,
        tokens_);
}

void Restore::decode_all(Pool &pool) {
    Stopwatch decoding;
    Buffer<uint8_t> rest = found_.checkpoint ? read_checkpoint(pool) : Buffer<uint8_t>();
    if (found_.checkpoint && rest.size() == 0) {
        return;
    }
    const bool ranged = memory_.probe.is_ranged;
    for (size_t first = ranged ? n_held_ : 0, last = 0; memory_.probe.layout && first < tokens_.size(); first = last) {
        last = std::min(tokens_.size(), ranged ? round_up(first + 1, codec::kSegmentTokens) : SIZE_MAX);
        const Excerpt excerpt = shelf_->read(found_.match, first, last);
        if (excerpt.end() <= std::max(first, n_held_) || (found_.checkpoint && excerpt.end() < last)) {
            return;
        }
        const View trailer = found_.checkpoint && !ranged ? state::body_of(rest.view()) : View();
        Part part{shelf_->decode(excerpt, tokens_, first, sequence_, trailer, pool), {}};
        decode_seconds_ += decoding.seconds();
        if (!hand_over(std::move(part)) || excerpt.end() < last) {
            return;
        }
        decoding = {};
    }
    if (found_.checkpoint && (ranged || !memory_.probe.layout)) {
        decode_seconds_ += decoding.seconds();
        hand_over({{}, std::move(rest)});
    }
}

bool Restore::hand_over(Part part) {
    std::unique_lock lock(mutex_);
    next_ = std::move(part);
    changed_.notify_all();
    changed_.wait(lock, [&] { return !next_ || stopped_; });
    return !stopped_;
}

bool Restore::apply(double seconds) {
    const state::Kv &kv = current_->attention.kv;
    if (!memory_.probe.is_ranged) {
        const View whole = kv.n_tokens ? current_->attention.bytes.view() : current_->rest.view();
        has_rest_ = memory_.replace(sequence_, whole);
        n_ready_ = !has_rest_ ? 0 : kv.n_tokens ? kv.n_tokens : tokens_.size();
        if (!has_rest_) {
            return false;
        }
    } else if (kv.n_tokens == 0) {
        has_rest_ = memory_.set_rest(sequence_, current_->rest.view());
        if (!has_rest_) {
            return false;
        }
    }
    for (const Stopwatch appending; n_ready_ < kv.end();) {
        const size_t last = std::min<size_t>(kv.end(), round_up(n_ready_ + 1, codec::kChunkTokens));
        if (!memory_.append(sequence_, tokens_, kv, n_ready_, last)) {
            return false;
        }
        n_ready_ = last;
        if (seconds >= 0 && n_ready_ < kv.end() && appending.seconds() > kTurnSeconds) {
            return true;
        }
    }
    current_.reset();
    return true;
}

Restore::State Restore::finish() {
    if (found_.checkpoint && !has_rest_ && n_ready_ != n_held_) {
        n_ready_ = 0; // attention that has run ahead of the rest is of no use
    }
    n_ready_ = memory_.keep(sequence_, n_ready_);
    return State::done;
}

Restore::State Restore::step(double seconds) {
    do {
        if (!current_) {
            std::unique_lock lock(mutex_);
            if (!wait_until(changed_, lock, seconds, [&] { return next_ || produced_; })) {
                return State::working;
            }
            if (!next_) {
                return finish();
            }
            current_ = std::exchange(next_, std::nullopt);
            changed_.notify_all();
        }
        if (!apply(seconds)) {
            // Only a full context leaves the sequence as it was, and only a host that polls has others to free.
            // The attention of a model with checkpoints cannot be counted apart, so such a model is not retried.
            const bool intact =
                !memory_.probe.is_ranged || (!found_.checkpoint && memory_.length(sequence_) == n_ready_);
            if (intact && seconds >= 0 && !std::exchange(was_full_, true)) {
                return State::needs_room;
            }
            warn("not restored in full: llama.cpp refused the state", llama_complaint());
            n_ready_ = found_.checkpoint ? 0 : n_ready_;
            return finish();
        }
    } while (seconds < 0 || !current_);
    return State::working;
}

} // namespace kvseq::host
