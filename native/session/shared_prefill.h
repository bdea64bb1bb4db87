// Lets requests that run at the same time prefill their common prefix once. One of them evaluates it, and the others
// wait, and are given a copy. That copy goes from memory to memory, so it is exact, and needs nothing of the disk.
#pragma once

#include "cache/copied_prefix.h"
#include "engine/prompt.h"

#include <list>

namespace kvseq {

struct CachedSequence;
class SharedPrefill;

// What a request lacks of its prompt. It says so before it reads the store, since another request may pass the end of
// their common prefix, or finish, while it reads.
struct CopyOrder {
    const PrefixCache *cache = nullptr;
    Tokens tokens;
    size_t n_held = 0;
    // If not, it takes only a prefix that the other request evaluates. The store has any other, and perhaps more.
    bool is_after_lookup = false;

    std::weak_ptr<SharedPrefill> promised_by; // until that has filled the copy, or has found that it cannot
    PrefixCopy copy;

    bool is_filled() const { return copy.n_tokens > 0; }
    bool is_promised() const { return !promised_by.expired(); }
};

// One request's prefill, as the others see it. It borrows the sequence and the prompt. While it lives, the sequence
// must hold nothing but a prefix of the prompt, and what was generated after all of it.
class SharedPrefill : public std::enable_shared_from_this<SharedPrefill> {
  public:
    // It shares no more than the first `limit` tokens.
    SharedPrefill(const CachedSequence &sequence, const Prompt &prompt, size_t limit);

    void limit(size_t n_tokens) { limit_ = std::min(limit_, n_tokens); }
    // How many of the order's tokens it can give, now or later. It returns 0 if those are too few more than are held,
    // or if it is too far from them to be worth the wait.
    size_t offer(const CopyOrder &order) const;

    void promise(const std::shared_ptr<CopyOrder> &order, size_t n_tokens);
    // Fills the copies that the sequence has reached, and withdraws the promises that it cannot keep.
    void serve();
    // Where the prefill must stop for them, after `n_held` tokens; SIZE_MAX if nowhere.
    size_t next_stop(size_t n_held) const;

  private:
    struct Promise {
        std::weak_ptr<CopyOrder> order;
        size_t n_tokens;
    };

    size_t last_usable_end(size_t n_tokens) const;
    PrefixCopy read_copy(Range missing) const;

    const CachedSequence &sequence_;
    const Prompt &prompt_;
    const size_t first_evaluated_;
    size_t limit_;
    std::list<Promise> promises_;
};

// Matches the prefills that are under way in a session with the orders. Each lasts as long as its caller keeps it.
class SharedPrefills {
  public:
    // The new prefill promises what it can to the orders that no other has.
    std::shared_ptr<SharedPrefill> add(const CachedSequence &sequence, const Prompt &prompt, size_t limit);
    // The prefill with the longest offer, if there is one, promises that.
    std::shared_ptr<CopyOrder> place(CopyOrder order);

  private:
    void match(const std::shared_ptr<CopyOrder> &order);

    std::list<std::weak_ptr<SharedPrefill>> prefills_;
    std::list<std::weak_ptr<CopyOrder>> orders_;
};

} // namespace kvseq
