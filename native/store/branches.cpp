#include "store/branches.h"

#include "base/error.h"
#include "store/index.h"
#include "store/record.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace kvseq::store {
namespace {

// A count of visits is kept above 2 to this power. Otherwise the counts in an old store would underflow to zero, and
// their ratios would be undefined.
constexpr double kMinLog2Visits = -200;

// The caller compares its prompt with each neighbour, so there are few.
constexpr size_t kMaxNeighbours = 6;
// The search for neighbours looks at no more than this many links and forks together, however large the trie is.
constexpr size_t kMaxNeighbourSteps = 4 * kMaxNeighbours;

// Returns the chunks that hang from a record, the most visited first.
std::vector<Row> chunks_under(Index &index, const Digest &parent) {
    std::vector<Row> chunks;
    for (const Row &child : index.children(parent)) {
        if (child.kind == Kind::chunk) {
            chunks.push_back(child);
        }
    }
    std::stable_sort(chunks.begin(), chunks.end(), [](const Row &a, const Row &b) { return a.heat > b.heat; });
    return chunks;
}

// One run of neighbours().
class NeighbourSearch {
  public:
    NeighbourSearch(Index &index, const Digest &root, Level worst, size_t max_length)
        : index_(index), root_(root), worst_(worst), max_length_(max_length) {}

    // Walks from the end of the path up to the root, and tries the branches that leave it.
    std::vector<Match> run(const std::vector<Link> &path) {
        Digest next_on_path; // zero at the path's end
        for (auto link = path.rbegin(); link != path.rend() && has_steps_left(); ++link) {
            try_branches_of(*link, next_on_path);
            next_on_path = link->id;
        }
        if (has_steps_left()) {
            try_branches_of(Link::at_root(root_), next_on_path);
        }
        return found_;
    }

  private:
    bool has_steps_left() const { return n_steps_ < kMaxNeighbourSteps; }

    // Returns whether a chunk, as a Row or a Link, can be a part of a neighbour.
    template <class Chunk> bool is_eligible(const Chunk &chunk) const { return !chunk.base && chunk.level <= worst_; }

    void try_branches_of(const Link &link, const Digest &next_on_path) {
        const std::optional<Row> chunk = index_.find(link.id);
        if (chunk && chunk->base) {
            try_path_through(index_.find(chunk->base));
        } else if (chunk && link.end < chunk->end) {
            try_path_through(index_.find(chunk->id)); // The part of this chunk after the link is a branch too.
        }

        for (const Row &fork : chunks_under(index_, link.id)) {
            if (fork.id == next_on_path) {
                continue;
            }
            ++n_steps_;
            if (!has_steps_left()) {
                break;
            }
            if (fork.base) {
                try_path_through(index_.find(fork.base));
            } else {
                try_path_through(fork);
            }
        }
        ++n_steps_;
    }

    // Adds the most visited path through a chunk to the neighbours, if that path qualifies.
    void try_path_through(const std::optional<Row> &chunk) {
        if (!chunk) {
            return;
        }
        const Row last = follow_most_visited(*chunk);
        const Match candidate = path_to(index_, last.id, last.end);
        if (candidate.length() == 0) {
            return;
        }
        // A base may be a chunk of draft KV, which lies in the draft model's trie.
        if (index_.find(candidate.path.front().id)->parent != root_) {
            return;
        }
        const bool is_all_eligible = std::all_of(candidate.path.begin(), candidate.path.end(),
                                                 [&](const Link &link) { return is_eligible(link); });
        const bool is_new = std::none_of(found_.begin(), found_.end(),
                                         [&](const Match &other) { return other.path.back().id == last.id; });
        if (is_all_eligible && is_new && found_.size() < kMaxNeighbours) {
            found_.push_back(candidate);
        }
    }

    // Descends from a chunk, always to the most visited chunk that continues it from its end. Returns the last one.
    Row follow_most_visited(Row chunk) {
        while (chunk.end < max_length_) {
            const std::vector<Row> children = chunks_under(index_, chunk.id);
            const auto continues_chunk = [&](const Row &child) {
                return child.begin == chunk.end && is_eligible(child);
            };
            const auto next = std::find_if(children.begin(), children.end(), continues_chunk);
            if (next == children.end()) {
                break;
            }
            chunk = *next;
        }
        return chunk;
    }

    Index &index_;
    Digest root_;
    Level worst_;
    size_t max_length_;

    size_t n_steps_ = 0;
    std::vector<Match> found_;
};

using RowsByParent = std::map<Digest, std::vector<Row>>;

// Grows a subtree from `top`, always by the chunk of the highest `rank` that hangs from it, until it holds
// `max_tokens`.
RowsByParent best_subtree(Index &index, const Row &top, size_t max_tokens, double Row::*rank) {
    RowsByParent subtree;
    std::multimap<double, Row, std::greater<>> frontier;
    frontier.emplace(top.*rank, top);
    size_t n_tokens = 0;
    while (!frontier.empty() && n_tokens < max_tokens) {
        const Row best = frontier.begin()->second;
        frontier.erase(frontier.begin());
        subtree[best.parent].push_back(best);
        n_tokens += best.end - best.begin;
        for (const Row &child : chunks_under(index, best.id)) {
            frontier.emplace(child.*rank, child);
        }
    }
    return subtree;
}

// Calls `callback` for the root and for each chunk of that subtree, with all the tokens up to the chunk's end.
void walk_best_subtree(const Store &store, const Digest &root, size_t max_tokens, double Row::*rank,
                       const std::function<void(const Tokens &, const Row &)> &callback) {
    Row top;
    top.id = root;
    RowsByParent subtree;
    store.query([&](Index &index) { subtree = best_subtree(index, top, max_tokens, rank); });

    // The walk is depth first. Each chunk overwrites `tokens` from its own start on, so among the forks of one chunk,
    // the latest must be taken first.
    Tokens tokens;
    std::vector<Row> pending{top};
    while (!pending.empty()) {
        const Row row = pending.back();
        pending.pop_back();

        Header header;
        try {
            header = read_header(store.config().record(row.id));
        } catch (const Error &) {
            continue; // The chunk was probably evicted after the query.
        }
        tokens.resize(row.begin);
        tokens.insert(tokens.end(), header.tokens.begin(), header.tokens.end());
        callback(tokens, row);

        std::vector<Row> forks = std::move(subtree[row.id]);
        std::sort(forks.begin(), forks.end(), [](const Row &a, const Row &b) { return a.begin < b.begin; });
        pending.insert(pending.end(), forks.begin(), forks.end());
    }
}

} // namespace

Probabilities::Probabilities(const Store &store) {
    std::vector<Row> rows;
    store.query([&](Index &index) { rows = index.all(); });
    const double heat_of_one_visit = store.config().heat();
    for (const Row &row : rows) {
        if (row.kind != Kind::chunk) {
            continue;
        }
        Node &node = nodes_[row.id];
        node.visits = std::exp2(std::max(row.heat - heat_of_one_visit, kMinLog2Visits));
        node.end = row.end;
        nodes_[row.parent].visits_by_fork[row.begin] += node.visits;
    }
}

// Returns how many of a node's visits got as far as `position`. Those are the visits to the forks at that position or
// later. If nothing continues the node from its end, that end is a branch too, which has the node's own visits.
double Probabilities::visits_reaching(const Digest &id, uint32_t position) const {
    const auto found = nodes_.find(id);
    if (found == nodes_.end()) {
        return 0;
    }
    const Node &node = found->second;
    const bool is_continued = node.visits_by_fork.count(node.end) > 0;
    double visits = is_continued ? 0 : node.visits;
    for (const auto &[fork_position, fork_visits] : node.visits_by_fork) {
        if (fork_position >= position) {
            visits += fork_visits;
        }
    }
    return visits;
}

// Returns the share of the visits to a link's node that went on to `next`. If `next` is null or not a known chunk, it
// returns the share that got to the link's end.
double Probabilities::share_following(const Link &link, const Link *next) const {
    const double all_visits = visits_reaching(link.id, 0);
    if (all_visits > 0) {
        const auto next_node = next ? nodes_.find(next->id) : nodes_.end();
        if (next_node != nodes_.end()) {
            return next_node->second.visits / all_visits;
        }
        return visits_reaching(link.id, link.end) / all_visits;
    }
    return 1;
}

double Probabilities::of(const Digest &root, const std::vector<Link> &path) const {
    double probability = 1;
    Link link = Link::at_root(root);
    for (const Link &next : path) {
        probability *= share_following(link, &next);
        link = next;
    }
    return probability * share_following(link, nullptr);
}

std::vector<Match> neighbours(const Store &store, const Digest &root, const Match &match, Level worst,
                              size_t max_length) {
    std::vector<Match> found;
    store.query([&](Index &index) { found = NeighbourSearch(index, root, worst, max_length).run(match.path); });
    return found;
}

void for_each_hot_chunk(const Store &store, const Digest &root, size_t max_tokens, const ChunkCallback &callback) {
    walk_best_subtree(store, root, max_tokens, &Row::heat, [&](const Tokens &tokens, const Row &row) {
        callback(tokens, row.begin, std::exp2(row.heat - store.config().heat()));
    });
}

void for_each_recent_chunk(const Store &store, const Digest &root, size_t max_tokens,
                           const std::function<void(const Tokens &tokens, const Row &chunk)> &callback) {
    walk_best_subtree(store, root, max_tokens, &Row::last_used, [&](const Tokens &tokens, const Row &row) {
        if (row.id != root) {
            callback(tokens, row);
        }
    });
}

} // namespace kvseq::store
