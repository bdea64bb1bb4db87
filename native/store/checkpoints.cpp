#include "store/checkpoints.h"

#include <algorithm>

namespace kvseq::store {
namespace {

constexpr size_t kLongestAnswer = 64; // chunks

// What leaves a path: the rest of a chunk from position `from` on, and all that hangs from that rest.
struct Branch {
    Digest chunk;
    uint32_t from;
};

struct Survey {
    std::vector<Row> checkpoints;
    bool is_answer = true;
};

// False too if the chunk cannot be read, so that nothing is dropped on a guess.
bool is_within_message(const Store &store, Branch branch, bool goes_on,
                       const std::function<bool(int32_t)> &ends_message) {
    Header header;
    try {
        header = read_header(store.config().record(branch.chunk));
    } catch (const Error &) {
        return false;
    }
    const size_t end = goes_on ? header.end() : header.end() - 1; // an answer's own end is its last token
    for (size_t at = std::max(branch.from, header.begin); at < end; ++at) {
        if (ends_message(header.tokens[at - header.begin])) {
            return false;
        }
    }
    return true;
}

Survey survey(const Store &store, Index &index, Branch branch, const std::function<bool(int32_t)> &ends_message) {
    Survey found;
    std::vector<Branch> pending{branch};
    for (size_t count = 0; !pending.empty() && (found.is_answer || found.checkpoints.empty()); ++count) {
        const auto [id, from] = pending.back();
        pending.pop_back();
        bool goes_on = false;
        for (const Row &row : index.children(id, from + 1)) {
            row.kind == Kind::snapshot ? found.checkpoints.push_back(row) : pending.push_back({row.id, row.begin});
            goes_on |= row.kind == Kind::chunk;
        }
        found.is_answer &= count < kLongestAnswer && ends_message;
        if (found.is_answer) {
            found.is_answer = is_within_message(store, {id, from}, goes_on, ends_message);
        }
    }
    return found;
}

struct Kept {
    Row row;
    bool is_fork = false;
};

// The one to drop, or none.
std::vector<Kept>::iterator least_useful(std::vector<Kept> &kept, uint32_t end, uint32_t last_user_end) {
    auto least = kept.end();
    double least_use = 0;
    size_t count = 0;
    uint64_t bytes = 0;
    for (auto at = kept.begin(); at != kept.end(); ++at) {
        if (at->is_fork || at->row.pinned) {
            continue;
        }
        ++count;
        bytes += at->row.bytes;
        if (at != kept.begin() && static_cast<size_t>(kept.end() - at) > kNewestCheckpoints &&
            at->row.begin != last_user_end) {
            const double use = 1.0 * (at[1].row.begin - at[-1].row.begin) / (end - at->row.begin + 1);
            if (least == kept.end() || use < least_use) {
                least = at;
                least_use = use;
            }
        }
    }
    return count > kMostCheckpoints || bytes > kMostCheckpointBytes ? least : kept.end();
}

} // namespace

void thin_checkpoints(const Store &store, const Match &match, const Turns &turns) {
    store.change([&](Transaction &change) {
        Index &index = change.index();
        std::vector<Kept> kept;
        for (size_t i = 0; i < match.path.size(); ++i) {
            const Link &link = match.path[i];
            const auto leaves = [&](uint32_t position, Branch branch) {
                const bool may_be_answer = position >= turns.answer && position < match.length();
                const Survey found = survey(store, index, branch, may_be_answer ? turns.ends_message : nullptr);
                for (const Row &row : found.is_answer ? found.checkpoints : std::vector<Row>()) {
                    row.pinned ? 0 : change.erase(row.id);
                }
                if (!kept.empty() && !found.is_answer && !found.checkpoints.empty()) {
                    kept.back().is_fork = true;
                }
            };
            std::vector<Row> rows = index.children(link.id);
            std::sort(rows.begin(), rows.end(), [](const Row &a, const Row &b) {
                return std::pair(a.begin, a.kind != Kind::snapshot) < std::pair(b.begin, b.kind != Kind::snapshot);
            });
            for (const Row &row : rows) {
                if (row.begin <= link.end && row.kind == Kind::snapshot) {
                    kept.push_back({row});
                } else if (row.begin <= link.end && (i + 1 == match.path.size() || row.id != match.path[i + 1].id)) {
                    leaves(row.begin, {row.id, row.begin});
                }
            }
            if (!rows.empty() && rows.back().begin > link.end) {
                leaves(link.end, {link.id, link.end});
            }
        }
        const auto next_to_drop = [&] { return least_useful(kept, match.length(), turns.last_user_end); };
        for (auto least = next_to_drop(); least != kept.end(); least = next_to_drop()) {
            change.erase(least->row.id);
            kept.erase(least);
        }
    });
}

} // namespace kvseq::store
