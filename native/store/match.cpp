#include "store/match.h"

#include <algorithm>
#include <optional>

namespace kvseq::store {

Link Link::from(const Row &row, uint32_t end) {
    Link link;
    link.id = row.id;
    link.profile = row.profile;
    link.base = row.base;
    link.level = row.level;
    link.is_raw = row.is_raw;
    link.begin = row.begin;
    link.end = end;
    return link;
}

Link Link::at_root(const Digest &root) {
    Link link;
    link.id = root;
    return link;
}

void Match::cut(uint32_t max_length) {
    while (!path.empty() && path.back().begin >= max_length) {
        path.pop_back();
    }
    if (!path.empty()) {
        path.back().end = std::min(path.back().end, max_length);
    }
}

Match path_to(Index &index, const Digest &id, uint32_t end) {
    Match match;
    uint32_t position = end;
    std::optional<Row> row = index.find(id);
    // Each step must lower the position, so this ends even if a damaged index has a cycle.
    while (row && row->kind == Kind::chunk && row->begin < position && position <= row->end) {
        match.path.push_back(Link::from(*row, position));
        position = row->begin;
        row = index.find(row->parent);
    }
    if (position > 0) {
        return {};
    }
    std::reverse(match.path.begin(), match.path.end());
    return match;
}

} // namespace kvseq::store
