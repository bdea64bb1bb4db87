#include "cache/drafter.h"

#include "store/branches.h"

namespace kvseq {
namespace {

constexpr size_t kMostTokens = 200'000; // about 30 MB of votes
constexpr double kRefreshSeconds = 120; // takes up other processes' entries, and forgets removed ones
constexpr std::chrono::milliseconds kFirstWait{50};
constexpr std::array<size_t, 2> kOrders{12, 5};
constexpr size_t kLongestPause = 64;

uint64_t hash_step(uint64_t hash, int32_t token) {
    return (hash + static_cast<uint32_t>(token) + 1) * 0x9e3779b97f4a7c15U ^ hash >> 29;
}

uint64_t hash_of(const Tokens &tokens, size_t first, size_t last, uint64_t hash) {
    for (size_t i = first; i < last; ++i) {
        hash = hash_step(hash, tokens[i]);
    }
    return hash;
}

// The contexts of position `at`, the most telling first. `path` is the hash of all before it.
std::array<uint64_t, 1 + kOrders.size()> contexts_at(const Tokens &tokens, size_t at, uint64_t path) {
    std::array<uint64_t, 1 + kOrders.size()> keys{path};
    for (size_t i = 0; i < kOrders.size(); ++i) {
        keys[i + 1] = hash_of(tokens, at - std::min(at, kOrders[i]), at, kOrders[i] << 40);
    }
    return keys;
}

// Learns from how much of the last draft the host kept, and forgets that draft.
void review(Pace &pace, const Tokens &tokens) {
    const Tokens last = std::exchange(pace.last, {});
    if (tokens.size() < pace.position) { // the host went back, as after a context shift
        pace = {};
        return;
    }
    if (last.empty() || pace.position == tokens.size()) {
        return;
    }
    const size_t kept = common_prefix(last, {&tokens[pace.position], tokens.data() + tokens.size()});
    pace.limit = kept == last.size() ? std::max(pace.limit, 2 * kept) : std::max<size_t>(kept, 2);
    pace.pause = kept >= std::min<size_t>(2, last.size()) ? 0 : std::min(2 * pace.pause + 2, kLongestPause);
    pace.resume_at = tokens.size() + pace.pause;
}

} // namespace

void Drafter::count(Votes &votes, const Tokens &tokens, size_t begin, float weight) {
    uint64_t path = hash_of(tokens, 0, begin, 0);
    for (size_t at = begin; at < tokens.size(); path = hash_step(path, tokens[at++])) {
        for (const uint64_t key : contexts_at(tokens, at, path)) {
            Vote &vote = votes[key];
            vote.total += weight;
            vote.lead += vote.token == tokens[at] ? weight : -weight;
            if (vote.lead <= 0) {
                vote = {tokens[at], -vote.lead, vote.total};
            }
        }
    }
}

void Drafter::learn(const Tokens &tokens, size_t begin) {
    if (age_ && votes_.size() < 4 * kMostTokens) {
        count(votes_, tokens, std::min(begin, tokens.size()), 1);
    }
}

void Drafter::refresh(const std::shared_ptr<const PrefixCache> &cache) {
    const bool is_first = !age_;
    if (!reading_.valid() && (is_first || age_->seconds() > kRefreshSeconds)) {
        age_.emplace();
        reading_ = cache->resources.background.start([cache] {
            Votes votes;
            if (const auto root = cache->root.find(cache->resources.store)) {
                store::each_passage(cache->resources.store, *root, kMostTokens,
                                    [&](const Tokens &tokens, size_t begin, double visits) {
                                        count(votes, tokens, begin, static_cast<float>(std::clamp(visits, 1e-3, 1e6)));
                                    });
            }
            return votes;
        });
    }
    if (reading_.valid() && reading_.wait_for(is_first * kFirstWait) == std::future_status::ready) {
        votes_ = reading_.get();
    }
}

Tokens Drafter::propose(const std::shared_ptr<const PrefixCache> &cache, const Tokens &tokens, size_t most,
                        Pace &pace) {
    refresh(cache);
    review(pace, tokens);
    pace.position = tokens.size();
    uint64_t path = hash_of(tokens, 0, tokens.size(), 0);
    Tokens recent(tokens.data() + tokens.size() - std::min(tokens.size(), kOrders[0]), tokens.data() + tokens.size());
    while (pace.last.size() < std::min(most, pace.limit)) {
        const auto keys = contexts_at(recent, recent.size(), path);
        // During a pause, only the trie itself may start a draft.
        const auto *end = pace.last.empty() && tokens.size() < pace.resume_at ? keys.begin() + 1 : keys.end();
        const auto *key = std::find_if(keys.begin(), end, [&](uint64_t known) { return votes_.count(known) != 0; });
        if (key == end) {
            break;
        }
        const Vote &vote = votes_[*key];
        pace.last.push_back(recent.emplace_back(vote.token));
        path = hash_step(path, vote.token);
        if (3 * vote.lead < vote.total) {
            break; // a fork: what follows a toss of a coin is not worth verifying
        }
    }
    return pace.last;
}

} // namespace kvseq
