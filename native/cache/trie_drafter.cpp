#include "cache/trie_drafter.h"

#include "base/media.h"
#include "store/branches.h"

#include <utility>

namespace kvseq {
namespace {

constexpr size_t kMaxCountedTokens = 200'000; // about 30 MB of votes
constexpr size_t kMaxVotes = 4 * kMaxCountedTokens;
constexpr double kRefreshSeconds = 120; // a refresh takes up other processes' entries, and forgets removed ones
constexpr double kFirstRefreshWaitSeconds = 0.05;
constexpr std::array<size_t, 2> kNgramOrders{12, 5}; // the longest first
constexpr size_t kMaxPauseTokens = 64;

uint64_t hash_next(uint64_t hash, int32_t token) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15U;
    return ((hash + static_cast<uint32_t>(token) + 1) * kGoldenRatio) ^ (hash >> 29);
}

uint64_t hash_tokens(const Tokens &tokens, size_t first, size_t last, uint64_t seed) {
    uint64_t hash = seed;
    for (size_t i = first; i < last; ++i) {
        hash = hash_next(hash, tokens[i]);
    }
    return hash;
}

// The hash of the `order` tokens before `position`. Each order has its own seed.
uint64_t hash_ngram(const Tokens &tokens, size_t position, size_t order) {
    return hash_tokens(tokens, position - std::min(position, order), position, uint64_t{order} << 40);
}

} // namespace

void DraftLength::update(const Tokens &tokens) {
    const bool host_went_back = tokens.size() < position_; // as after a context shift
    if (host_went_back) {
        *this = {};
    }
    const Tokens drafted = std::exchange(last_draft_, {});
    const size_t drafted_at = std::exchange(position_, tokens.size());
    if (drafted.empty() || drafted_at == tokens.size()) {
        return;
    }

    const Tokens generated(tokens.data() + drafted_at, tokens.data() + tokens.size());
    const size_t n_accepted = common_prefix(drafted, generated);
    if (n_accepted == drafted.size()) {
        limit_ = std::max(limit_, 2 * n_accepted);
    } else {
        limit_ = std::max<size_t>(n_accepted, 2);
    }
    const bool has_paid = n_accepted >= std::min<size_t>(2, drafted.size());
    pause_ = has_paid ? 0 : std::min(2 * pause_ + 2, kMaxPauseTokens);
    resume_at_ = tokens.size() + pause_;
}

void TrieDrafter::Vote::add(int32_t next, float weight) {
    total += weight;
    lead += next == token ? weight : -weight;
    if (lead <= 0) {
        token = next;
        lead = -lead;
    }
}

void TrieDrafter::count(Votes &votes, const Tokens &tokens, size_t first, float weight) {
    uint64_t prefix_hash = hash_tokens(tokens, 0, first, 0);
    for (size_t position = first; position < tokens.size(); ++position) {
        const int32_t token = tokens[position];
        votes[prefix_hash].add(token, weight);
        for (const size_t order : kNgramOrders) {
            votes[hash_ngram(tokens, position, order)].add(token, weight);
        }
        prefix_hash = hash_next(prefix_hash, token);
    }
}

TrieDrafter::Votes TrieDrafter::count_stored(const PrefixCache &cache) {
    Votes votes;
    const auto count_chunk = [&](const Tokens &tokens, size_t first, double visits) {
        const auto weight = static_cast<float>(std::clamp(visits, 1e-3, 1e6)); // so that floats can add them up
        count(votes, tokens, first, weight);
    };
    if (const std::optional<Digest> root = cache.root().find(cache.store())) {
        store::for_each_hot_chunk(cache.store(), *root, kMaxCountedTokens, count_chunk);
    }
    return votes;
}

void TrieDrafter::learn(const Tokens &tokens, size_t first) {
    const bool is_in_use = since_refresh_.has_value();
    if (is_in_use && votes_.size() < kMaxVotes) {
        count(votes_, tokens, std::min(first, tokens.size()), 1);
    }
}

void TrieDrafter::refresh(const std::shared_ptr<const PrefixCache> &cache) {
    const bool is_first = !since_refresh_;
    const bool is_due = is_first || since_refresh_->seconds() > kRefreshSeconds;
    if (is_due && !refreshed_votes_.valid()) {
        since_refresh_.emplace();
        refreshed_votes_ = cache->resources().background.start([cache] { return count_stored(*cache); });
    }
    const double wait_seconds = is_first ? kFirstRefreshWaitSeconds : 0;
    if (refreshed_votes_.valid() && is_ready(refreshed_votes_, wait_seconds)) {
        votes_ = refreshed_votes_.get();
    }
}

// The vote of the most telling context that has one: the whole prefix, and then each n-gram. Null if none has.
const TrieDrafter::Vote *TrieDrafter::find_vote(const Tokens &recent, uint64_t prefix_hash, bool uses_ngrams) const {
    if (const auto found = votes_.find(prefix_hash); found != votes_.end()) {
        return &found->second;
    }
    if (!uses_ngrams) {
        return nullptr;
    }
    for (const size_t order : kNgramOrders) {
        if (const auto found = votes_.find(hash_ngram(recent, recent.size(), order)); found != votes_.end()) {
            return &found->second;
        }
    }
    return nullptr;
}

Tokens TrieDrafter::propose(const std::shared_ptr<const PrefixCache> &cache, const Tokens &tokens, size_t max_tokens,
                            DraftLength &length) {
    refresh(cache);
    length.update(tokens);

    uint64_t prefix_hash = hash_tokens(tokens, 0, tokens.size(), 0);
    const size_t n_recent = std::min(tokens.size(), kNgramOrders.front());
    Tokens recent(tokens.data() + tokens.size() - n_recent, tokens.data() + tokens.size());
    Tokens draft_tokens;
    while (draft_tokens.size() < std::min(max_tokens, length.limit())) {
        // During a pause, only a stored prompt that the sequence still follows may start a draft.
        const bool uses_ngrams = !draft_tokens.empty() || !length.is_paused();
        const Vote *vote = find_vote(recent, prefix_hash, uses_ngrams);
        if (!vote || is_media(vote->token)) {
            break;
        }
        draft_tokens.push_back(vote->token);
        recent.push_back(vote->token);
        prefix_hash = hash_next(prefix_hash, vote->token);
        if (!vote->is_decisive()) {
            break; // what follows a near tie is not worth verifying
        }
    }
    length.set_last_draft(draft_tokens);
    return draft_tokens;
}

} // namespace kvseq
