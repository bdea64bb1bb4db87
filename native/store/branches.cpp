#include "store/branches.h"

#include <algorithm>
#include <cmath>

namespace kvseq::store {
namespace {

constexpr size_t kMostNeighbours = 6;

// The hottest first.
std::vector<Row> chunks_under(Index &index, const Digest &parent) {
    std::vector<Row> rows = index.children(parent);
    rows.erase(std::remove_if(rows.begin(), rows.end(), [](const Row &row) { return row.kind != Kind::chunk; }),
               rows.end());
    std::stable_sort(rows.begin(), rows.end(), [](const Row &a, const Row &b) { return a.heat > b.heat; });
    return rows;
}

} // namespace

Probabilities::Probabilities(const Store &store) {
    std::vector<Row> rows;
    store.query([&](Index &index) { rows = index.all(); });
    const double now = store.config().heat();
    for (const Row &row : rows) {
        if (row.kind == Kind::chunk) {
            Node &node = nodes_[row.id];
            node.visits = std::exp2(std::max(row.heat - now, -200.0));
            node.end = row.end;
            nodes_[row.parent].forks[row.begin] += node.visits;
        }
    }
}

// The ways on, at or after a position: each fork, and the chunk's own end if nothing continues it.
double Probabilities::ways_from(const Digest &id, uint32_t position) const {
    const auto found = nodes_.find(id);
    if (found == nodes_.end()) {
        return 0;
    }
    const Node &node = found->second;
    double sum = node.forks.count(node.end) ? 0 : node.visits;
    for (auto fork = node.forks.lower_bound(position); fork != node.forks.end(); ++fork) {
        sum += fork->second;
    }
    return sum;
}

double Probabilities::of(const Digest &root, const std::vector<Link> &path) const {
    double chance = 1;
    for (size_t i = 0; i <= path.size(); ++i) {
        const Link link = i ? path[i - 1] : Link{root};
        const auto next = i < path.size() ? nodes_.find(path[i].id) : nodes_.end();
        if (const double all = ways_from(link.id, 0); all > 0) {
            chance *= (next != nodes_.end() ? next->second.visits : ways_from(link.id, link.end)) / all;
        }
    }
    return chance;
}

std::vector<Match> neighbours(const Store &store, const Digest &root, const Match &match, Level worst, size_t most) {
    std::vector<Match> found;
    store.query([&](Index &index) {
        found.clear();
        const auto is_plain = [&](const auto &chunk) { return !chunk.base && chunk.level <= worst; };
        const auto descend = [&](std::optional<Row> row) {
            while (row && row->end < most) {
                const std::vector<Row> rows = chunks_under(index, row->id);
                const auto next = std::find_if(rows.begin(), rows.end(), [&](const Row &child) {
                    return child.begin == row->end && is_plain(child);
                });
                if (next == rows.end()) {
                    break;
                }
                row = *next;
            }
            const Match whole = row ? path_to(index, row->id, row->end) : Match();
            const auto same = [&](const Match &other) { return other.path.back().id == row->id; };
            // A base may be a draft model's chunk, in another trie.
            if (whole.length() && index.find(whole.path[0].id)->parent == root &&
                std::all_of(whole.path.begin(), whole.path.end(), is_plain) &&
                std::none_of(found.begin(), found.end(), same) && found.size() < kMostNeighbours) {
                found.push_back(whole);
            }
        };
        for (size_t i = match.path.size() + 1, n_tried = 0; i-- > 0 && n_tried < 4 * kMostNeighbours; ++n_tried) {
            const Link link = i ? match.path[i - 1] : Link{root};
            const Row own = index.find(link.id).value_or(Row());
            if (own.base || link.end < own.end) {
                descend(index.find(own.base ? own.base : own.id));
            }
            for (const Row &fork : chunks_under(index, link.id)) {
                if ((i == match.path.size() || fork.id != match.path[i].id) && ++n_tried < 4 * kMostNeighbours) {
                    descend(fork.base ? index.find(fork.base) : fork);
                }
            }
        }
    });
    return found;
}

void each_passage(const Store &store, const Digest &root, size_t most, const Passage &passage) {
    std::map<Digest, std::vector<Row>> chosen; // by parent
    store.query([&](Index &index) {
        chosen.clear();
        std::multimap<double, Row, std::greater<>> frontier{{0, Row{root}}};
        for (size_t count = 0; !frontier.empty() && count < most;) {
            const Row row = frontier.extract(frontier.begin()).mapped();
            chosen[row.parent].push_back(row);
            count += row.end - row.begin;
            for (const Row &child : chunks_under(index, row.id)) {
                frontier.emplace(child.heat, child);
            }
        }
    });

    // Depth first, and the latest fork first, since each overwrites the tokens after its start.
    Tokens tokens;
    for (std::vector<Row> pending{{root}}; !pending.empty();) {
        const Row row = pending.back();
        pending.pop_back();
        try {
            const Tokens own = read_header(store.config().record(row.id)).tokens;
            tokens.resize(row.begin);
            tokens.insert(tokens.end(), own.begin(), own.end());
        } catch (const Error &) {
            continue; // evicted meanwhile
        }
        passage(tokens, row.begin, std::exp2(row.heat - store.config().heat()));
        std::vector<Row> forks = std::move(chosen[row.id]);
        std::sort(forks.begin(), forks.end(), [](const Row &a, const Row &b) { return a.begin < b.begin; });
        pending.insert(pending.end(), forks.begin(), forks.end());
    }
}

} // namespace kvseq::store
