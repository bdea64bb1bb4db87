#include "store/search.h"

#include "base/error.h"
#include "store/record.h"
#include "store/transaction.h"

#include <algorithm>

namespace kvseq::store {
namespace {

// A chunk that the search has reached. The nodes are kept in a vector, whose first is where the search began.
struct SearchNode {
    Link link;
    size_t parent_index = 0;
};

bool is_better_end(const Link &link, const Link &other) {
    if (link.end != other.end) {
        return link.end > other.end;
    }
    return link.level < other.level;
}

// Returns the links from the first node, which is left out, down to nodes[last].
std::vector<Link> links_down_to(const std::vector<SearchNode> &nodes, size_t last) {
    std::vector<Link> links;
    for (size_t i = last; i != 0; i = nodes[i].parent_index) {
        links.push_back(nodes[i].link);
    }
    std::reverse(links.begin(), links.end());
    return links;
}

} // namespace

Match PrefixSearch::extend(Index &index, const Digest &root, const Match &start) {
    met_unreadable_ = start.met_unreadable;
    const Link top = start.path.empty() ? Link::at_root(root) : start.path.back();

    // The search is breadth first: the loop appends to the vector that it walks.
    std::vector<SearchNode> nodes{SearchNode{top}};
    size_t best = 0;
    for (size_t i = 0; i < nodes.size(); ++i) {
        const Link link = nodes[i].link;
        if (is_better_end(link, nodes[best].link)) {
            best = i;
        }
        if (link.end == tokens_.size()) {
            continue;
        }
        for (const Row &row : index.on_edge(edge_key(link.id, link.end, tokens_[link.end]))) {
            if (const std::optional<Link> next = follow(link, row)) {
                nodes.push_back({*next, i});
            }
        }
    }

    Match match = start;
    const std::vector<Link> extension = links_down_to(nodes, best);
    match.path.insert(match.path.end(), extension.begin(), extension.end());
    match.met_unreadable = met_unreadable_;
    return match;
}

// Returns the part of a chunk that the tokens follow, or nothing if the chunk cannot be used. The index says that the
// chunk continues `parent` with the next token.
std::optional<Link> PrefixSearch::follow(const Link &parent, const Row &row) {
    if (!is_usable_(row)) {
        return std::nullopt;
    }
    const std::optional<Header> header = try_read_header(row.id);
    if (!header) {
        return std::nullopt;
    }

    // The file is the truth, and the index may be damaged or out of date.
    const bool continues_parent = header->kind == Kind::chunk && header->parent == parent.id &&
                                  header->begin == parent.end && header->tokens.front() == tokens_[parent.end];
    const bool agrees_with_row = header->level == row.level && header->end() == row.end;
    if (!continues_parent || !agrees_with_row) {
        suspects_.push_back(row.id);
        return std::nullopt;
    }

    const auto first_unmatched =
        std::mismatch(tokens_.begin() + parent.end, tokens_.end(), header->tokens.begin(), header->tokens.end()).first;
    const auto end = static_cast<uint32_t>(first_unmatched - tokens_.begin());
    return Link::from(Row::from(*header), end);
}

std::optional<Header> PrefixSearch::try_read_header(const Digest &id) {
    try {
        return read_header(config_.record(id));
    } catch (const Error &error) {
        if (error.fault() == Fault::unreadable) {
            met_unreadable_ = true;
        }
        if (error.is_loss()) {
            suspects_.push_back(id);
        } else {
            warnings_.push_back(skipped_record_message(id, error));
        }
        return std::nullopt;
    }
}

} // namespace kvseq::store
