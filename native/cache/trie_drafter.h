// Drafts tokens for speculative decoding from the stored prompts. While the sequence follows a stored one, it drafts
// that one's most visited continuation. Otherwise it drafts what followed the last few tokens anywhere.
#pragma once

#include "base/clock.h"
#include "cache/prefix_cache.h"

#include <future>
#include <unordered_map>

namespace kvseq {

// How many tokens to draft, in the course of one answer. A rejected token costs the host a fraction of what an
// accepted one gains. So drafts grow while they are right, and n-gram drafting pauses while they are wrong.
class DraftLength {
  public:
    // Learns from how much of the last draft is in `tokens`.
    void update(const Tokens &tokens);
    // Notes a draft that goes on from the tokens of the last update().
    void set_last_draft(Tokens draft_tokens) { last_draft_ = std::move(draft_tokens); }

    size_t limit() const { return limit_; }
    bool is_paused() const { return position_ < resume_at_; }

  private:
    size_t limit_ = 4;
    size_t pause_ = 0; // in tokens
    size_t resume_at_ = 0;
    size_t position_ = 0; // where the last draft starts
    Tokens last_draft_;
};

class TrieDrafter {
  public:
    // The first call, and one now and then, has the cache's prompts read again on another thread.
    Tokens propose(const std::shared_ptr<const PrefixCache> &cache, const Tokens &tokens, size_t max_tokens,
                   DraftLength &length);
    // Counts the tokens from position `first` on at once, ahead of their save.
    void learn(const Tokens &tokens, size_t first);

  private:
    // The token that most often followed a context, by a weighted Boyer-Moore majority vote.
    struct Vote {
        int32_t token = -1;
        float lead = 0;
        float total = 0;

        void add(int32_t next, float weight);
        bool is_decisive() const { return 3 * lead >= total; }
    };
    using Votes = std::unordered_map<uint64_t, Vote>; // by a hash of the context

    static void count(Votes &votes, const Tokens &tokens, size_t first, float weight);
    static Votes count_stored(const PrefixCache &cache);
    void refresh(const std::shared_ptr<const PrefixCache> &cache);
    const Vote *find_vote(const Tokens &recent, uint64_t prefix_hash, bool uses_ngrams) const;

    Votes votes_;
    std::future<Votes> refreshed_votes_;
    std::optional<Stopwatch> since_refresh_; // nothing until the first draft is asked for
};

} // namespace kvseq
