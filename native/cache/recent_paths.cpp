#include "cache/recent_paths.h"

namespace kvseq {
namespace {

constexpr size_t kMaxRecentPaths = 16;
constexpr size_t kMinLinksSkipped = 16; // a shorter path is as quick to search from the root
constexpr size_t kMaxTokensAfterStart = 512;

// How many of a path's first links any prompt must follow that agrees with it for `n_common` tokens.
size_t count_links_within(const std::vector<store::Link> &path, size_t n_common) {
    const auto ends_within = [&](const store::Link &link) { return link.end < n_common; };
    return std::partition_point(path.begin(), path.end(), ends_within) - path.begin();
}

} // namespace

store::Match RecentPaths::start_for(const Digest &root, Level worst, const Tokens &tokens) {
    const std::scoped_lock lock(mutex_);
    for (const Entry &entry : entries_) {
        if (entry.root != root || entry.worst != worst) {
            continue;
        }
        const std::vector<store::Link> &path = entry.match.path;
        const size_t n_links = count_links_within(path, common_prefix(entry.tokens, tokens));
        if (n_links >= kMinLinksSkipped && path[n_links - 1].end + kMaxTokensAfterStart >= tokens.size()) {
            store::Match start;
            start.path.assign(path.data(), path.data() + n_links);
            start.n_compactions = entry.match.n_compactions;
            return start;
        }
    }
    return {};
}

void RecentPaths::remember(const Digest &root, Level worst, const Tokens &tokens, const store::Match &match) {
    if (match.path.size() < kMinLinksSkipped) {
        return;
    }
    const auto is_earlier_turn = [&](const Entry &entry) {
        return entry.root == root && entry.worst == worst &&
               common_prefix(entry.tokens, tokens) + kMaxTokensAfterStart >= entry.tokens.size();
    };
    const std::scoped_lock lock(mutex_);
    entries_.remove_if(is_earlier_turn);
    entries_.push_front({root, worst, tokens, match});
    if (entries_.size() > kMaxRecentPaths) {
        entries_.pop_back();
    }
}

} // namespace kvseq
