// Finds what can be restored of a prompt, without blocking the host. It reads the store, gives the shared store and the
// saves under way their chance to add to that, and then reads again. All of that together gets the time that prefilling
// would take. A failure is a warning and a miss.
#pragma once

#include "base/clock.h"
#include "session/outcome.h"
#include "session/services.h"

namespace kvseq {

class Lookup {
  public:
    struct Query {
        std::shared_ptr<const PrefixCache> cache;
        // The cache of a drafter that only a prefill of the target can fill, so that no more is of use than both
        // have. May be null.
        std::shared_ptr<const PrefixCache> dependent_draft_cache;
        Tokens tokens;     // no more than may be restored
        size_t n_held = 0; // how many of them the sequence holds already
        // The length of the prompt that they start, if CacheHit::limit is wanted.
        std::optional<uint32_t> n_prompt;
    };

    struct Result {
        CacheHit hit;
        Fork fork;
        bool has_failed = false; // whether the store could not be read, in whole or in part
        size_t n_pending = 0;    // how many of the tokens were in saves still to be written, when the lookup began
    };

    // Only looks at what is stored now.
    Lookup(SessionServices &services, Query query);
    // Also fetches `prompt` from the shared store, and waits for the saves under way.
    Lookup(SessionServices &services, Query query, Prompt prompt);

    // Returns nothing if the deadline came first, and it must be called again.
    std::optional<Result> step(const Deadline &deadline);

  private:
    enum class Phase : uint8_t { first_read, fetching, waiting_for_save, last_read };

    void start_read();
    Result take_read();
    void start_fetch();
    // These two return false if the deadline came first.
    bool wait_for_fetch(const Deadline &deadline);
    bool wait_for_save(const Deadline &deadline);

    const store::Store &store() const { return query_.cache->store(); }
    size_t n_available() const { return std::max(query_.n_held, first_.hit.length()); }

    SessionServices &services_;
    const Query query_;
    const Prompt prompt_;
    const size_t n_pending_;
    const bool has_pending_fork_;
    const Deadline timeout_;
    Phase phase_;

    std::optional<TimedRead<Result>> read_;
    Result first_;
    std::optional<PendingFetches::Fetch> fetch_;
    std::optional<Deadline> fetch_timeout_;
    std::optional<Deadline> save_timeout_;
};

} // namespace kvseq
