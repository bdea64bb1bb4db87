#include "cache/restore.h"

#include "base/log.h"
#include "cache/record_check.h"
#include "codec/checkpoint.h"
#include "model/geometry.h"

namespace kvseq {
namespace {

constexpr double kHistoryCost = 0.4;   // of a token that only serves for prediction
constexpr double kTurnSeconds = 0.005; // of appending, before other sequences get their turn

// The decoding thread's side of restoring a stored prefix.
struct PrefixDecoder {
    std::shared_ptr<const PrefixCache> cache;
    CacheHit found;
    Tokens tokens;
    size_t n_held;
    int32_t sequence;

    // Empty if it cannot be read.
    Buffer<uint8_t> decode_checkpoint(Pool &pool, const std::atomic<bool> &stop) const {
        CacheResources &resources = cache->resources;
        const Digest &id = found.checkpoint->id;
        const auto record = cache->read_checkpoint(id);
        if (!record) {
            return {};
        }
        try {
            Buffer<uint8_t> rest = codec::decode_checkpoint(record->payload, tokens, resources.profiles.source(),
                                                            &converter(), pool, &stop);
            return adapt_rest(cache->probe(), std::move(rest), sequence, tokens);
        } catch (const Error &error) {
            if (error.status() == KVSEQ_ERR_FORMAT && resources.store.read(id, record_check(resources.profiles))) {
                resources.store.set_aside(id);
            }
            throw;
        }
    }

    state::Built decode_chunks(const LoadedChunks &loaded, size_t first, View trailer, Pool &pool,
                               const std::atomic<bool> &stop) const {
        try {
            return cache->decode(loaded, tokens, first, sequence, trailer, pool, stop);
        } catch (const Error &error) {
            // Records that are each sound may still not decode together. They would keep good ones from being stored.
            if (error.status() == KVSEQ_ERR_FORMAT && cache->check(found.match, first, loaded.end())) {
                cache->resources.store.set_aside(loaded.records.back().header.id);
            }
            throw;
        }
    }

    void operator()(Handover &host) const {
        const StateFormat &probe = cache->probe();
        Pool pool(cache->resources.settings.n_threads);
        Buffer<uint8_t> rest = found.checkpoint ? decode_checkpoint(pool, host.stop) : Buffer<uint8_t>();
        if (found.checkpoint && rest.size() == 0) {
            return;
        }
        const bool ranged = probe.is_ranged;
        for (size_t first = ranged ? n_held : 0, last = 0; probe.layout && first < tokens.size(); first = last) {
            last = std::min(tokens.size(), ranged ? round_up(first + 1, codec::kSegmentTokens) : SIZE_MAX);
            const LoadedChunks loaded = cache->read(found.match, first, last);
            if (loaded.end() <= std::max(first, n_held) || (found.checkpoint && loaded.end() < last)) {
                return;
            }
            const View trailer = found.checkpoint && !ranged ? state::body_of(rest.view()) : View();
            host.give({decode_chunks(loaded, first, trailer, pool, host.stop), {}});
            if (loaded.end() < last) {
                return;
            }
        }
        if (found.checkpoint && (ranged || !probe.layout)) {
            host.give({{}, std::move(rest)});
        }
    }
};

} // namespace

Source stored_prefix(std::shared_ptr<const PrefixCache> cache, const CacheHit &found, const Tokens &prompt,
                     size_t n_held, int32_t sequence) {
    const Tokens tokens = first_of(prompt, found.length());
    return {tokens, n_held, found.checkpoint.has_value(),
            PrefixDecoder{std::move(cache), found, tokens, n_held, sequence}};
}

void Handover::give(Part part) {
    std::unique_lock lock(mutex_);
    decode_seconds_ += since_taken_.seconds();
    next_ = std::move(part);
    changed_.notify_all();
    changed_.wait(lock, [&] { return !next_ || stop; });
    check_stop(&stop);
}

Restore::Restore(Ledger &ledger, const CacheResources &resources, Memory &memory, int32_t sequence, Source source)
    : resources_(resources), memory_(memory), sequence_(sequence), tokens_(std::move(source.tokens)),
      n_held_(source.n_held), needs_rest_(source.has_checkpoint), n_ready_(source.n_held),
      decoder_(ledger.reads, 0,
               [decode = std::move(source.decode), handover = handover_, store = resources.store] {
                   try {
                       decode(*handover);
                   } catch (const std::exception &error) {
                       if (!handover->stop) {
                           store.complain(join("not restored: ", error.what()));
                       }
                   }
                   const std::scoped_lock lock(handover->mutex_);
                   handover->is_finished_ = true;
                   handover->changed_.notify_all();
               }),
      patience_(decoder_.has_started() ? ledger.patience(tokens_.size() - n_held_) : 0) {}

Restore::~Restore() { stop_decoder(); }

void Restore::stop_decoder() {
    const std::scoped_lock lock(handover_->mutex_);
    handover_->stop = true;
    handover_->changed_.notify_all();
}

double Restore::cost(const Memory &memory, size_t n_stored, size_t n_held) {
    const size_t first = memory.probe.is_ranged ? n_held : 0;
    return static_cast<double>(n_stored - first) + kHistoryCost * static_cast<double>(first % codec::kSegmentTokens);
}

double Restore::seconds_per_token() const {
    const std::scoped_lock lock(handover_->mutex_);
    return n_ready_ == tokens_.size() ? handover_->decode_seconds_ / cost(memory_, n_ready_, n_held_) : 0;
}

bool Restore::apply(const Deadline &deadline) {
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
        if (!deadline.is_unlimited() && n_ready_ < kv.end() && appending.seconds() > kTurnSeconds) {
            return true;
        }
    }
    current_.reset();
    return true;
}

Restore::State Restore::finish() {
    stop_decoder();
    if (needs_rest_ && !has_rest_) {
        n_ready_ = std::min(n_ready_, n_held_); // attention that has run ahead of the rest is of no use
    }
    n_ready_ = memory_.keep(sequence_, n_ready_);
    return State::done;
}

Restore::State Restore::step(const Deadline &deadline) {
    do {
        if (!current_) {
            Handover &from = *handover_;
            std::unique_lock lock(from.mutex_);
            // Only the decoder's time counts, and not what the host spends between two calls.
            const auto patience = [&] { return patience_ - from.decode_seconds_ - from.since_taken_.seconds(); };
            const bool has_news = from.changed_.wait_for(lock, as_duration(std::min(deadline.left(), patience())),
                                                         [&] { return from.next_ || from.is_finished_; });
            if (!has_news && patience() > 0) {
                return State::working;
            }
            current_ = std::exchange(from.next_, std::nullopt);
            from.since_taken_ = {};
            from.changed_.notify_all();
            lock.unlock();
            is_exhausted_ = has_news && !current_;
            if (!has_news) {
                resources_.store.complain(join("not restored: ", decoder_.give_up().what()));
            }
            if (!current_) {
                return finish();
            }
        }
        if (!apply(deadline)) {
            // Only a full context leaves the sequence as it was, and only a host that polls has others to free.
            // The attention of a model with checkpoints cannot be counted apart, so such a model is not retried.
            const bool intact = !memory_.probe.is_ranged || (!needs_rest_ && memory_.length(sequence_) == n_ready_);
            if (intact && !deadline.is_unlimited() && !std::exchange(was_full_, true)) {
                return State::needs_room;
            }
            warn("not restored in full: llama.cpp refused the state", llama_complaint());
            n_ready_ = needs_rest_ ? 0 : n_ready_;
            return finish();
        }
        if (n_ready_ == tokens_.size() && (has_rest_ || !needs_rest_)) {
            return finish();
        }
    } while (deadline.is_unlimited() || !current_);
    return State::working;
}

} // namespace kvseq
