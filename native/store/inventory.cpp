#include "store/inventory.h"

#include "base/error.h"
#include "store/raw_tier.h"
#include "store/record.h"

#include <algorithm>
#include <set>
#include <utility>

namespace kvseq::store {
namespace {

// A copy of the whole index, which says where the entries end.
class TrieCopy {
  public:
    explicit TrieCopy(std::map<Digest, Row> rows) : rows_(std::move(rows)) {
        for (const auto &[id, row] : rows_) {
            const Row *parent = find(row.parent);
            if (!parent || parent->end != row.begin) {
                continue;
            }
            continued_.insert(parent->id);
            if (row.kind == Kind::chunk) {
                continued_by_chunk_.insert(parent->id);
            }
        }
    }

    const std::map<Digest, Row> &rows() const { return rows_; }

    // Returns whether a chunk or a checkpoint hangs from the very end of the record.
    bool is_continued(const Row &row) const { return continued_.count(row.id) > 0; }

    bool ends_entry(const Row &row) const {
        return row.pinned || (!is_continued(row) && !is_checkpoint_within_entry(row));
    }

    // Returns the entry that ends at `last`.
    Entry trace_entry(const Row &last) const {
        Entry entry;
        entry.last = last;
        uint32_t end = last.end;
        const Row *row = &last;
        // The bound on the path's length matters only if a damaged index has a cycle.
        while (row && row->is_in_trie() && entry.path.size() < rows_.size()) {
            entry.path.push_back(Link::from(*row, end));
            entry.bytes += row->bytes;
            entry.root = row->parent;
            end = row->begin;
            row = find(row->parent);
        }
        std::reverse(entry.path.begin(), entry.path.end());
        return entry;
    }

    // Adds up the records under each root.
    std::map<Digest, TierBytes> bytes_by_root() const {
        std::vector<const Row *> parents_first;
        for (const auto &[id, row] : rows_) {
            if (row.is_in_trie()) {
                parents_first.push_back(&row);
            }
        }
        std::sort(parents_first.begin(), parents_first.end(),
                  [](const Row *a, const Row *b) { return a->begin < b->begin; });

        std::map<Digest, Digest> roots;
        std::map<Digest, TierBytes> totals;
        for (const Row *row : parents_first) {
            const auto of_parent = roots.find(row->parent);
            const Digest root = of_parent == roots.end() ? row->parent : of_parent->second;
            roots[row->id] = root;
            (row->is_raw ? totals[root].raw : totals[root].compressed) += round_up(row->bytes, kBlockBytes);
        }
        return totals;
    }

  private:
    const Row *find(const Digest &id) const {
        const auto found = rows_.find(id);
        return found == rows_.end() ? nullptr : &found->second;
    }

    // A checkpoint that has more tokens stored after it is a part of that longer entry, and not an entry of its own.
    bool is_checkpoint_within_entry(const Row &row) const {
        const Row *parent = find(row.parent);
        if (row.kind != Kind::checkpoint || !parent) {
            return false;
        }
        return row.begin < parent->end || continued_by_chunk_.count(parent->id) > 0;
    }

    std::map<Digest, Row> rows_;
    std::set<Digest> continued_;
    std::set<Digest> continued_by_chunk_;
};

// Estimates the raw size of the whole prompt that ends with a chunk. A checkpoint counts only for itself.
uint64_t raw_bytes_up_to(const Row &row) {
    const uint32_t n_tokens = row.end - row.begin;
    if (n_tokens == 0) {
        return row.raw_bytes;
    }
    const uint64_t bytes_per_token = row.raw_bytes / n_tokens;
    return bytes_per_token * row.end;
}

void add_to_inventory(Inventory &inventory, const TrieCopy &trie, const Row &row) {
    ++inventory.n_chunks;
    inventory.n_tokens += row.end - row.begin;
    inventory.coded_bytes += row.bytes;
    inventory.raw_bytes += row.raw_bytes;
    if (!trie.is_continued(row)) {
        inventory.unshared_bytes += raw_bytes_up_to(row);
    }
    if (trie.ends_entry(row)) {
        inventory.entries.push_back(trie.trace_entry(row));
    }
}

} // namespace

Inventory take_inventory(const Store &store) {
    Inventory inventory;
    inventory.capacity = store.config().max_bytes; // This stands if the store does not exist yet.
    std::map<Digest, Row> rows;
    store.query([&](Index &index) {
        for (const Row &row : index.all()) {
            rows[row.id] = row;
        }
        inventory.numbers = index.numbers();
        inventory.usage = store.config().usage(index);
        inventory.capacity = store.config().capacity(index);
        const RawTier tier(store.config(), index);
        inventory.raw_tier_bytes = tier.bytes();
        inventory.max_raw_tier_bytes = tier.max_bytes();
    });

    const TrieCopy trie(std::move(rows));
    inventory.bytes_by_root = trie.bytes_by_root();
    for (const auto &[id, row] : trie.rows()) {
        if (row.kind == Kind::conversation) {
            inventory.conversations.push_back(row);
        } else if (row.is_in_trie()) {
            add_to_inventory(inventory, trie, row);
        }
    }
    std::stable_sort(inventory.entries.begin(), inventory.entries.end(),
                     [](const Entry &a, const Entry &b) { return a.last.last_used > b.last.last_used; });
    return inventory;
}

Tokens tokens_of(const Store &store, const std::vector<Link> &path, Tokens tokens) {
    for (const Link &link : path) {
        Header header;
        try {
            header = read_header(store.config().record(link.id));
        } catch (const Error &) {
            break;
        }
        // The chunk may have been shortened since the path was found.
        const bool holds_link = header.begin == tokens.size() && header.begin <= link.end && link.end <= header.end();
        if (!holds_link) {
            break;
        }
        const uint32_t n_used = link.end - header.begin;
        tokens.insert(tokens.end(), header.tokens.begin(), header.tokens.begin() + n_used);
    }
    return tokens;
}

Row find_entry(const Store &store, const std::string &prefix) {
    std::vector<Row> rows;
    store.query([&](Index &index) { rows = index.all(); });

    std::vector<Row> candidates;
    for (const Row &row : rows) {
        const bool has_prefix = !prefix.empty() && row.id.hex().compare(0, prefix.size(), prefix) == 0;
        if (has_prefix && (row.is_in_trie() || row.kind == Kind::conversation)) {
            candidates.push_back(row);
        }
    }
    if (candidates.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "no entry has an id that starts with '", prefix, "'");
    }
    if (candidates.size() > 1) {
        fail(KVSEQ_ERR_ARGUMENT, "several entries have an id that starts with '", prefix, "'; give more of the id");
    }
    return candidates.front();
}

} // namespace kvseq::store
