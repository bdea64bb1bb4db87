// Finds what can be restored of a prompt, once the shared store and the saves under way have had their chance. All
// of that together gets the time that prefilling would take.
#pragma once

#include "session/ledger.h"

namespace kvseq {

class Lookup {
  public:
    struct Question {
        std::shared_ptr<const PrefixCache> cache;
        // A draft that only a prefill of the target can fill, so that no more is of use than both have. May be null.
        std::shared_ptr<const PrefixCache> follower;
        Tokens tokens;     // no more than may be restored
        size_t n_held = 0; // of them
    };

    // `prompt` is what to ask the shared store for. With none, it only looks at what is stored now.
    Lookup(Ledger &ledger, Question question, Tokens prompt = {});

    // Nothing if it must be called again.
    std::optional<CacheHit> step(const Deadline &deadline);
    // How many of the tokens were in saves still to be written, when it began.
    size_t n_pending() const { return n_pending_; }

  private:
    enum class Phase : uint8_t { reading, fetching, awaiting_save, reading_again };

    void start_read();
    void start_fetch();
    // These return false if they must be called again.
    bool await_fetch(const Deadline &deadline);
    bool await_save(const Deadline &deadline);

    size_t pending_prefix() const;
    size_t n_stored() const { return std::max(question_.n_held, found_.length()); }

    Ledger &ledger_;
    const Question question_;
    const Tokens prompt_;
    const size_t n_pending_; // when it began
    const Deadline patience_;
    Phase phase_ = Phase::reading;
    CacheHit found_;
    std::optional<TimedRead<CacheHit>> read_;
    std::shared_future<void> fetch_;
    std::optional<Deadline> fetch_patience_, save_patience_;
};

} // namespace kvseq
