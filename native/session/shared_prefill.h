// Lets requests that run at the same time prefill their common prefix once. One of them evaluates it, and the others
// wait, and are given a copy. That copy goes from memory to memory, so it is exact, and needs nothing of the disk.
#pragma once

#include "cache/copied_prefix.h"
#include "engine/prompt.h"

#include <list>

namespace kvseq {

struct CachedSequence;

// One request's prefill, as the others see it. It borrows the sequence and the prompt. While it lives, the sequence
// must hold nothing but a prefix of the prompt, and what was generated after all of it.
class SharedPrefill {
  public:
    SharedPrefill(const CachedSequence &sequence, const Prompt &prompt) : sequence_(sequence), prompt_(prompt) {}

    // Shares no more than the first `n_tokens`.
    void limit(size_t n_tokens) { limit_ = std::min(limit_, n_tokens); }
    // How many of a prompt's tokens it has given or will give to a sequence of that cache, if that holds `n_held`. It
    // returns 0 if it has too few more than those, or is too far from them to be worth the wait.
    size_t offer(const PrefixCache &cache, const Tokens &tokens, size_t n_held) const;

    // Asks for those positions. The result has no tokens until serve() has filled it.
    std::shared_ptr<const PrefixCopy> ask(Range missing);
    // Fills the copies that the sequence has reached. One that it cannot fill is dropped.
    void serve();
    bool has_promised(const std::shared_ptr<const PrefixCopy> &copy) const;
    // Where the prefill must stop for them, after `n_held` tokens; SIZE_MAX if nowhere.
    size_t next_stop(size_t n_held) const;

  private:
    struct Promise {
        Range missing;
        std::weak_ptr<PrefixCopy> copy;
    };

    size_t last_usable_end(size_t n_tokens) const;
    void fill(PrefixCopy &copy, Range missing) const;

    const CachedSequence &sequence_;
    const Prompt &prompt_;
    size_t limit_ = SIZE_MAX;
    std::list<Promise> promises_;
};

// The prefills that are under way in a session.
class SharedPrefills {
  public:
    struct Offer {
        std::weak_ptr<SharedPrefill> prefill;
        size_t n_tokens = 0;
    };

    std::shared_ptr<SharedPrefill> add(const CachedSequence &sequence, const Prompt &prompt);
    // The longest of their SharedPrefill::offer().
    Offer best_offer(const PrefixCache &cache, const Tokens &tokens, size_t n_held) const;

  private:
    std::list<std::weak_ptr<SharedPrefill>> prefills_;
};

} // namespace kvseq
