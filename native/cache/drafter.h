// Guesses how a sequence goes on, from those on a shelf: by the trie's counts while it follows a stored
// one, and otherwise by what followed its last few tokens anywhere.
#pragma once

#include "cache/prefix_cache.h"

#include <future>
#include <unordered_map>

namespace kvseq {

// How boldly to draft for one answer. A rejected token costs the host a fraction of an accepted one's gain,
// so drafts grow while they are right, and pause while they are wrong.
struct Pace {
    size_t limit = 4;
    size_t pause = 0, resume_at = 0;
    size_t position = 0; // of the last draft
    Tokens last;
};

class Drafter {
  public:
    // The first call, and one now and then, reads the shelf again on another thread.
    Tokens propose(const std::shared_ptr<const PrefixCache> &cache, const Tokens &tokens, size_t most, Pace &pace);
    // Counts tokens from `begin` on at once, ahead of their save.
    void learn(const Tokens &tokens, size_t begin);

  private:
    // The token that most often followed a context, by a running majority vote.
    struct Vote {
        int32_t token = -1;
        float lead = 0, total = 0;
    };
    using Votes = std::unordered_map<uint64_t, Vote>;

    static void count(Votes &votes, const Tokens &tokens, size_t begin, float weight);
    void refresh(const std::shared_ptr<const PrefixCache> &cache);

    Votes votes_;
    std::future<Votes> reading_;
    std::optional<Stopwatch> age_;
};

} // namespace kvseq
