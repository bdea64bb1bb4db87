#include "store/heat.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace kvseq::store {
namespace {

// A conversation's earlier chunks are renewed at most once in each period of this length, which is short beside the
// half-life of a visit.
constexpr double kRenewalPeriodSeconds = 3600;

// The last chunk of a conversation that a request continues.
struct ContinuedLeaf {
    size_t index_on_path = 0;
    double last_used = 0;
};

// Returns the path's last chunk if the path uses all of it and no other chunk hangs from it. Such a visit is taken to
// be the next turn of a conversation.
std::optional<ContinuedLeaf> find_continued_leaf(Index &index, const std::vector<Link> &path) {
    const auto is_chunk = [](const Link &link) { return link.begin < link.end; };
    const auto last_chunk = std::find_if(path.rbegin(), path.rend(), is_chunk);
    if (last_chunk == path.rend()) {
        return std::nullopt;
    }
    const std::optional<Row> row = index.find(last_chunk->id);
    if (!row || row->end != last_chunk->end || !index.is_leaf(row->id)) {
        return std::nullopt;
    }
    const auto index_on_path = static_cast<size_t>(path.rend() - last_chunk) - 1;
    return ContinuedLeaf{index_on_path, row->last_used};
}

bool are_in_same_renewal_period(double seconds, double other_seconds) {
    return std::floor(seconds / kRenewalPeriodSeconds) == std::floor(other_seconds / kRenewalPeriodSeconds);
}

// Returns the share of a record that a link uses. A checkpoint has no tokens, and is always used whole.
double share_used(const Link &link, const Row &row) {
    if (row.end <= row.begin) {
        return 1;
    }
    return static_cast<double>(link.end - link.begin) / (row.end - row.begin);
}

} // namespace

double add_heat(double a, double b) {
    // The larger is factored out, because 2^heat itself would overflow.
    const double larger = std::max(a, b);
    return larger + std::log2(std::exp2(a - larger) + std::exp2(b - larger));
}

void count_visit(const Config &config, Index &index, const std::vector<Link> &path) {
    const std::optional<ContinuedLeaf> continued = find_continued_leaf(index, path);
    const double now = config.clock();

    // A conversation's last chunk protects all the earlier ones from eviction, so they need no update at every turn.
    size_t first_updated = 0;
    if (continued && are_in_same_renewal_period(continued->last_used, now)) {
        first_updated = continued->index_on_path;
    }

    for (size_t i = first_updated; i < path.size(); ++i) {
        std::optional<Row> row = index.find(path[i].id);
        if (!row) {
            continue;
        }
        // A prompt that shares only a chunk's first few tokens says little about the rest, so it counts in proportion.
        const double visit_heat = config.heat() + std::log2(share_used(path[i], *row));
        if (continued) {
            // Another turn makes a conversation recent, but no likelier to be wanted once it is over. If its turns
            // added up, long finished chats would crowd out live ones.
            row->heat = std::max(row->heat, visit_heat);
        } else {
            row->heat = add_heat(row->heat, visit_heat);
        }
        row->last_used = now;
        index.update(*row);
    }
}

} // namespace kvseq::store
