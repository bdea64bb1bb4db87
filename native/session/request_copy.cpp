// The phases in which a Request gets a prefix that another request is prefilling.
#include "session/request.h"

#include <utility>

namespace kvseq {

Request::Phase Request::ask_for_copy(const Deadline &deadline) {
    // A host that blocks could not evaluate the other prompt meanwhile.
    if (deadline.is_unlimited() || n_exact_ != kAll || !draft_can_catch_up()) {
        return finish_target();
    }
    const SharedPrefills::Offer offer = services_.prefills.best_offer(*target_.cache, restorable_tokens(), n_held_);
    if (offer.n_tokens == 0) {
        return finish_target();
    }
    awaited_prefill_ = offer.prefill;
    awaited_copy_ = offer.prefill.lock()->ask({n_held_, offer.n_tokens});
    return Phase::await_copy;
}

Request::Phase Request::await_copy(const Deadline &deadline) {
    const std::shared_ptr<SharedPrefill> prefill = awaited_prefill_.lock();
    if (prefill) {
        prefill->serve();
    }
    if (awaited_copy_->n_tokens > 0) {
        start_restore(target_,
                      copied_prefix(std::move(awaited_copy_), prompt_.tokens, target_.engine, target_.id, n_held_));
        return Phase::restore_copy;
    }
    if (prefill && prefill->has_promised(awaited_copy_) && !deadline.is_unlimited()) {
        return Phase::await_copy;
    }
    awaited_copy_.reset();
    return Phase::look_up_target; // The other request may have saved what it got to.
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
