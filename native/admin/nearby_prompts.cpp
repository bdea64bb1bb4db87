#include "admin/nearby_prompts.h"

#include <algorithm>

namespace kvseq {
namespace {

constexpr size_t kNearTokens = 32;      // on each side of the position
constexpr size_t kMaxNearbyPrompts = 8; // of those that fork at the position, and of the others
// How much longer than the prompt a stored one is read, to find the prompt's text after a stretch that was dropped.
constexpr size_t kMaxExtraTokens = 1 << 15;

// The chunks that hang from a record, the most recently used first.
std::vector<store::Row> child_chunks(store::Index &index, const Digest &parent, size_t min_position) {
    std::vector<store::Row> rows = index.children(parent, min_position);
    const auto is_checkpoint = [](const store::Row &row) { return row.kind != store::Kind::chunk; };
    rows.erase(std::remove_if(rows.begin(), rows.end(), is_checkpoint), rows.end());
    std::sort(rows.begin(), rows.end(), [](const auto &a, const auto &b) { return a.last_used > b.last_used; });
    return rows;
}

// Walks every branch that starts near the position, and follows each from there by its most recently used chunks.
class NearbySearch {
  public:
    NearbySearch(const store::Store &store, store::Index &index, const Tokens &tokens, size_t position)
        : store_(store), index_(index), tokens_(tokens), position_(position),
          first_(position - std::min(position, kNearTokens)), last_(position + kNearTokens) {}

    // `path` starts with the root.
    std::vector<NearbyPrompt> search(const std::vector<store::Link> &path) {
        for (auto link = path.rbegin(); link != path.rend() && link->end >= first_; ++link) {
            if (link->begin <= position_) {
                visit(link->id, prefix_of(tokens_, link->begin), /*is_root=*/link->id == path.front().id);
                skipped_ = link->id;
            }
        }
        return std::move(found_);
    }

  private:
    // `stored` holds the tokens before the record.
    void visit(const Digest &id, Tokens stored, bool is_root) {
        if (!is_root) {
            append_chunk(id, stored);
        }
        const std::vector<store::Row> children = child_chunks(index_, id, first_);
        const bool is_continued = std::any_of(children.begin(), children.end(), [&](const store::Row &child) {
            return child.begin == stored.size() && child.begin <= last_;
        });
        if (!is_continued) {
            add(id, stored);
        }
        for (const store::Row &child : children) {
            if (child.begin <= last_ && child.id != skipped_ && n_at_position_ < kMaxNearbyPrompts) {
                visit(child.id, prefix_of(stored, child.begin), /*is_root=*/false);
            }
        }
    }

    // Adds the prompt that goes on from chunk `id`, unless it agrees with the prompt throughout the place.
    void add(Digest id, Tokens stored) {
        const size_t fork = common_prefix(stored, tokens_);
        if (fork < first_ || fork > last_ || fork == stored.size()) {
            return;
        }
        size_t &n_like_it = fork == position_ ? n_at_position_ : n_elsewhere_;
        if (n_like_it++ >= kMaxNearbyPrompts) {
            return;
        }
        size_t min_position = last_ + 1;
        while (stored.size() < tokens_.size() + kMaxExtraTokens) {
            const std::vector<store::Row> children = child_chunks(index_, id, min_position);
            if (children.empty()) {
                break;
            }
            id = children.front().id;
            min_position = children.front().begin + 1;
            append_chunk(id, stored);
        }
        found_.push_back({fork, Tokens(stored.begin() + fork, stored.end())});
    }

    void append_chunk(const Digest &id, Tokens &stored) const {
        const store::Header header = store::read_header(store_.config().record(id));
        stored.resize(header.begin);
        stored.insert(stored.end(), header.tokens.begin(), header.tokens.end());
    }

    const store::Store &store_;
    store::Index &index_;
    const Tokens &tokens_;
    const size_t position_;
    const size_t first_;
    const size_t last_;
    Digest skipped_; // the next chunk of the prompt's own path, which has been visited
    std::vector<NearbyPrompt> found_;
    size_t n_at_position_ = 0;
    size_t n_elsewhere_ = 0;
};

} // namespace

std::vector<NearbyPrompt> prompts_forking_near(const store::Store &store, const Digest &root, const store::Match &match,
                                               const Tokens &tokens, size_t position) {
    std::vector<store::Link> path{store::Link::at_root(root)};
    path.insert(path.end(), match.path.begin(), match.path.end());
    std::vector<NearbyPrompt> prompts;
    store.query([&](store::Index &index) { prompts = NearbySearch(store, index, tokens, position).search(path); });
    std::stable_partition(prompts.begin(), prompts.end(), [&](const auto &prompt) { return prompt.fork == position; });
    return prompts;
}

} // namespace kvseq
