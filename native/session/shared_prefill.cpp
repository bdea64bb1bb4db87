#include "session/shared_prefill.h"

#include "base/log.h"
#include "session/cached_sequence.h"

namespace kvseq {

SharedPrefill::SharedPrefill(const CachedSequence &sequence, const Prompt &prompt, size_t limit)
    : sequence_(sequence), prompt_(prompt), first_evaluated_(sequence.length()), limit_(limit) {}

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

size_t SharedPrefill::offer(const CopyOrder &order) const {
    if (order.cache != sequence_.cache.get()) {
        return 0;
    }
    const size_t n_tokens = last_usable_end(common_prefix(prompt_.tokens, order.tokens));
    const size_t n_at_hand = order.is_after_lookup ? order.n_held : std::max(order.n_held, first_evaluated_);
    if (n_tokens < n_at_hand + kMinTimedTokens) {
        return 0;
    }
    // If both evaluated, they would share the machine, and each would take twice as long.
    const size_t n_to_wait_for = n_tokens - std::min(n_tokens, sequence_.length());
    return n_to_wait_for <= 2 * (n_tokens - order.n_held) ? n_tokens : 0;
}

void SharedPrefill::promise(const std::shared_ptr<CopyOrder> &order, size_t n_tokens) {
    order->promised_by = weak_from_this();
    promises_.push_back({order, n_tokens});
}

void SharedPrefill::serve() {
    promises_.remove_if([&](const Promise &promise) {
        const std::shared_ptr<CopyOrder> order = promise.order.lock();
        if (!order) {
            return true;
        }
        const size_t n_tokens = last_usable_end(promise.n_tokens);
        if (n_tokens > order->n_held) {
            if (sequence_.length() < n_tokens) {
                return false;
            }
            try {
                order->copy = read_copy({order->n_held, n_tokens});
            } catch (const std::exception &error) {
                warn("a prefix is not shared: ", error.what());
                limit(0);
            }
        }
        order->promised_by.reset();
        return true;
    });
}

PrefixCopy SharedPrefill::read_copy(Range missing) const {
    const Engine &engine = sequence_.engine;
    PrefixCopy copy;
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
    return copy;
}

size_t SharedPrefill::next_stop(size_t n_held) const {
    size_t stop = SIZE_MAX;
    if (sequence_.engine.format().needs_checkpoints()) {
        for (const Promise &promise : promises_) {
            if (promise.n_tokens > n_held) {
                stop = std::min(stop, promise.n_tokens);
            }
        }
    }
    return stop;
}

std::shared_ptr<SharedPrefill> SharedPrefills::add(const CachedSequence &sequence, const Prompt &prompt, size_t limit) {
    prefills_.remove_if([](const std::weak_ptr<SharedPrefill> &prefill) { return prefill.expired(); });
    auto prefill = std::make_shared<SharedPrefill>(sequence, prompt, limit);
    prefills_.push_back(prefill);
    for (const std::weak_ptr<CopyOrder> &weak : orders_) {
        const std::shared_ptr<CopyOrder> order = weak.lock();
        if (order && !order->is_promised() && !order->is_filled()) {
            match(order);
        }
    }
    return prefill;
}

std::shared_ptr<CopyOrder> SharedPrefills::place(CopyOrder order) {
    orders_.remove_if([](const std::weak_ptr<CopyOrder> &earlier) { return earlier.expired(); });
    auto placed = std::make_shared<CopyOrder>(std::move(order));
    orders_.push_back(placed);
    match(placed);
    return placed;
}

void SharedPrefills::match(const std::shared_ptr<CopyOrder> &order) {
    std::shared_ptr<SharedPrefill> best;
    size_t n_best = 0;
    for (const std::weak_ptr<SharedPrefill> &weak : prefills_) {
        const std::shared_ptr<SharedPrefill> prefill = weak.lock();
        const size_t n_tokens = prefill ? prefill->offer(*order) : 0;
        if (n_tokens > n_best) {
            best = prefill;
            n_best = n_tokens;
        }
    }
    if (best) {
        best->promise(order, n_best);
    }
}

} // namespace kvseq
