#include "session/shared_prefill.h"

#include "base/log.h"
#include "session/cached_sequence.h"

namespace kvseq {

// A model with checkpoints can give a prefix only when it is at that prefix's end, or has kept a checkpoint there.
size_t SharedPrefill::last_usable_end(size_t n_tokens) const {
    const size_t n_shared = outside_media(prompt_.tokens, std::min(n_tokens, limit_));
    if (!sequence_.engine.format().needs_checkpoints() || sequence_.length() <= n_shared) {
        return n_shared;
    }
    size_t last = 0;
    for (const Checkpoint &checkpoint : sequence_.checkpoints) {
        if (checkpoint.position <= n_shared) {
            last = checkpoint.position;
        }
    }
    return last;
}

size_t SharedPrefill::offer(const PrefixCache &cache, const Tokens &tokens, size_t n_held) const {
    if (&cache != sequence_.cache.get()) {
        return 0;
    }
    const size_t n_tokens = last_usable_end(common_prefix(prompt_.tokens, tokens));
    if (n_tokens < n_held + kMinTimedTokens) {
        return 0;
    }
    // If both evaluated, they would share the machine, and each would take twice as long.
    const size_t n_to_wait_for = n_tokens - std::min(n_tokens, sequence_.length());
    return n_to_wait_for <= 2 * (n_tokens - n_held) ? n_tokens : 0;
}

std::shared_ptr<const PrefixCopy> SharedPrefill::ask(Range missing) {
    auto copy = std::make_shared<PrefixCopy>();
    promises_.push_back({missing, copy});
    return copy;
}

void SharedPrefill::serve() {
    promises_.remove_if([&](const Promise &promise) {
        const std::shared_ptr<PrefixCopy> copy = promise.copy.lock();
        const size_t n_tokens = last_usable_end(promise.missing.last);
        if (!copy || n_tokens <= promise.missing.first) {
            return true;
        }
        if (sequence_.length() < n_tokens) {
            return false;
        }
        try {
            fill(*copy, {promise.missing.first, n_tokens});
        } catch (const std::exception &error) {
            warn("a prefix is not shared: ", error.what());
            limit(0);
        }
        return true;
    });
}

void SharedPrefill::fill(PrefixCopy &copy, Range missing) const {
    const Engine &engine = sequence_.engine;
    if (engine.format().needs_checkpoints() && sequence_.length() == missing.last) {
        copy.checkpoint = engine.read_checkpoint(sequence_.id);
    }
    for (const Checkpoint &kept : sequence_.checkpoints) {
        if (kept.position == missing.last && copy.checkpoint.size() == 0) {
            copy.checkpoint = Buffer<uint8_t>(kept.state.size());
            std::copy_n(kept.state.view().data, kept.state.size(), copy.checkpoint.data());
        }
    }
    if (engine.format().attention) {
        copy.attention = engine.read(sequence_.id, {engine.plan_writes(missing).first_position(), missing.last});
    }
    copy.n_tokens = missing.last;
}

bool SharedPrefill::has_promised(const std::shared_ptr<const PrefixCopy> &copy) const {
    return std::any_of(promises_.begin(), promises_.end(),
                       [&](const Promise &promise) { return promise.copy.lock() == copy; });
}

size_t SharedPrefill::next_stop(size_t n_held) const {
    size_t stop = SIZE_MAX;
    if (sequence_.engine.format().needs_checkpoints()) {
        for (const Promise &promise : promises_) {
            if (promise.missing.last > n_held) {
                stop = std::min(stop, promise.missing.last);
            }
        }
    }
    return stop;
}

std::shared_ptr<SharedPrefill> SharedPrefills::add(const CachedSequence &sequence, const Prompt &prompt) {
    prefills_.remove_if([](const std::weak_ptr<SharedPrefill> &prefill) { return prefill.expired(); });
    auto prefill = std::make_shared<SharedPrefill>(sequence, prompt);
    prefills_.push_back(prefill);
    return prefill;
}

SharedPrefills::Offer SharedPrefills::best_offer(const PrefixCache &cache, const Tokens &tokens, size_t n_held) const {
    Offer best;
    for (const std::weak_ptr<SharedPrefill> &weak : prefills_) {
        const std::shared_ptr<SharedPrefill> prefill = weak.lock();
        const size_t n_tokens = prefill ? prefill->offer(cache, tokens, n_held) : 0;
        if (n_tokens > best.n_tokens) {
            best = {prefill, n_tokens};
        }
    }
    return best;
}

} // namespace kvseq
