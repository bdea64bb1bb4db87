#include "cache/recent_paths.h"

namespace kvseq {
namespace {

constexpr size_t kMostPaths = 16, kLeastLinks = 16, kMostTokensLeft = 512;

// How many of a path's links other tokens must follow too, if they agree with its own for `n_common`.
size_t links_within(const std::vector<store::Link> &path, size_t n_common) {
    const auto is_left = [&](const store::Link &link) { return link.end < n_common; };
    return std::partition_point(path.begin(), path.end(), is_left) - path.begin();
}

} // namespace

store::Match RecentPaths::start_for(const Digest &root, Level worst, const Tokens &tokens) {
    const std::scoped_lock lock(mutex_);
    for (const Entry &entry : entries_) {
        const size_t count = links_within(entry.path, common_prefix(entry.tokens, tokens));
        if (entry.root == root && entry.worst == worst && count >= kLeastLinks &&
            entry.path[count - 1].end + kMostTokensLeft >= tokens.size()) {
            return {{entry.path.data(), entry.path.data() + count}};
        }
    }
    return {};
}

void RecentPaths::remember(const Digest &root, Level worst, const Tokens &tokens, const store::Match &match) {
    if (match.path.size() < kLeastLinks) {
        return;
    }
    const std::scoped_lock lock(mutex_);
    entries_.remove_if([&](const Entry &entry) {
        return entry.root == root && entry.worst == worst &&
               common_prefix(entry.tokens, tokens) + kMostTokensLeft >= entry.tokens.size();
    });
    entries_.push_front({root, worst, tokens, match.path});
    entries_.resize(std::min(entries_.size(), kMostPaths));
}

} // namespace kvseq
