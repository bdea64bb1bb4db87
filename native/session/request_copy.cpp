// The phases in which a Request gets a prefix that another request is prefilling.
#include "session/request.h"

#include <utility>

namespace kvseq {

// Replaces the order, unless it has been filled with what follows those tokens.
void Request::order_copy(size_t n_held, const Deadline &deadline) {
    if (order_ && order_->is_filled() && order_->n_held == n_held) {
        return;
    }
    order_.reset();
    // A host that blocks could not evaluate the other prompt meanwhile.
    if (!options().shares_prefills || deadline.is_unlimited() || n_exact_ != kAll || !draft_can_catch_up()) {
        return;
    }
    CopyOrder order;
    order.cache = target_.cache.get();
    order.tokens = restorable_tokens();
    order.n_held = n_held;
    order.is_after_lookup = !lookup_;
    order_ = services_.prefills.place(std::move(order));
}

bool Request::has_copy_of(size_t n_tokens) const {
    return order_ && order_->n_held == n_held_ && order_->copy.n_tokens >= n_tokens;
}

Request::Phase Request::ask_for_copy(const Deadline &deadline) {
    order_copy(n_held_, deadline);
    return order_ && (order_->is_filled() || order_->is_promised()) ? Phase::await_copy : finish_target();
}

Request::Phase Request::await_copy(const Deadline &deadline) {
    if (const std::shared_ptr<SharedPrefill> prefill = order_->promised_by.lock()) {
        prefill->serve();
    }
    if (order_->is_promised() && !deadline.is_unlimited()) {
        return Phase::await_copy;
    }
    const std::shared_ptr<CopyOrder> order = std::move(order_);
    if (!order->is_filled()) {
        return Phase::look_up_target; // The other request may have saved what it got to.
    }
    auto copy = std::make_shared<const PrefixCopy>(std::move(order->copy));
    start_restore(target_, copied_prefix(std::move(copy), prompt_.tokens, target_.engine, target_.id, n_held_));
    return Phase::restore_copy;
}

Request::Phase Request::restore_copy(const Deadline &deadline) {
    if (!step_restore(deadline)) {
        return Phase::restore_copy;
    }
    const bool is_complete = restore_->is_complete();
    const size_t n_before = std::exchange(n_held_, restore_->n_held());
    restore_.reset();
    if (n_held_ < n_before) {
        keep_at_most(n_held_);
    } else {
        outcome_.n_from_memory += n_held_ - n_before;
        n_from_store_ = n_held_;
    }
    return is_complete ? ask_for_copy(deadline) : finish_target();
}

} // namespace kvseq
