#include "store/inventory.h"

#include <algorithm>
#include <set>

namespace kvseq::store {
namespace {

bool in_trie(const Row &row) { return row.kind == Kind::chunk || row.kind == Kind::snapshot; }

Entry trace(const Row &last, const std::map<Digest, Row> &rows) {
    Entry entry{last, last.parent, {}, 0};
    uint32_t end = last.end;
    // The bound on the path's length only matters if a damaged index has a cycle.
    for (auto at = rows.find(last.id); at != rows.end() && in_trie(at->second) && entry.path.size() < rows.size();
         at = rows.find(entry.root)) {
        const Row &row = at->second;
        entry.path.push_back({row.id, row.profile, row.base, row.level, row.begin, end});
        entry.bytes += row.bytes;
        entry.root = row.parent;
        end = row.begin;
    }
    std::reverse(entry.path.begin(), entry.path.end());
    return entry;
}

} // namespace

Inventory take_inventory(const Store &store) {
    Inventory inventory;
    inventory.capacity = store.config().max_bytes;
    std::map<Digest, Row> rows;
    store.query([&](Index &index) {
        for (const Row &row : index.all()) {
            rows[row.id] = row;
        }
        inventory.numbers = index.numbers();
        inventory.usage = store.config().usage(index);
        inventory.capacity = store.config().capacity(index);
    });

    std::set<Digest> continued, extended; // by any record, and by a chunk
    for (const auto &[id, row] : rows) {
        if (const auto parent = rows.find(row.parent); parent != rows.end() && parent->second.end == row.begin) {
            continued.insert(row.parent);
            extended.insert(row.kind == Kind::chunk ? row.parent : Digest());
        }
    }
    for (const auto &[id, row] : rows) {
        if (row.kind == Kind::conversation) {
            inventory.conversations.push_back(row);
        }
        if (!in_trie(row)) {
            continue;
        }
        const uint32_t n_tokens = row.end - row.begin;
        ++inventory.n_chunks;
        inventory.n_tokens += n_tokens;
        inventory.coded_bytes += row.bytes;
        inventory.raw_bytes += row.raw_bytes;
        if (!continued.count(id)) {
            inventory.unshared_bytes += n_tokens ? row.raw_bytes / n_tokens * row.end : row.raw_bytes;
        }
        // A checkpoint along the way is part of the entry that goes on from there.
        const auto parent = rows.find(row.parent);
        const bool on_the_way = row.kind == Kind::snapshot && parent != rows.end() &&
                                (row.begin < parent->second.end || extended.count(row.parent));
        if ((!continued.count(id) && !on_the_way) || row.pinned) {
            inventory.entries.push_back(trace(row, rows));
        }
    }
    std::stable_sort(inventory.entries.begin(), inventory.entries.end(),
                     [](const Entry &a, const Entry &b) { return a.last.last_used > b.last.last_used; });
    return inventory;
}

Tokens tokens_of(const Store &store, const std::vector<Link> &path) {
    Tokens tokens;
    for (const Link &link : path) {
        Header header;
        try {
            header = read_header(store.config().record(link.id));
        } catch (const Error &) {
            break;
        }
        if (header.begin != tokens.size() || header.end() < link.end || link.end < header.begin) {
            break;
        }
        tokens.insert(tokens.end(), header.tokens.begin(), header.tokens.begin() + (link.end - header.begin));
    }
    return tokens;
}

Row find_entry(const Store &store, const std::string &prefix) {
    std::vector<Row> found;
    store.query([&](Index &index) { found = index.all(); });
    const auto other = [&](const Row &row) {
        return prefix.empty() || row.id.hex().rfind(prefix, 0) != 0 ||
               !(in_trie(row) || row.kind == Kind::conversation);
    };
    found.erase(std::remove_if(found.begin(), found.end(), other), found.end());
    if (found.size() != 1) {
        fail(KVSEQ_ERR_ARGUMENT, found.empty() ? "no entry has" : "several entries have", " an id that starts with '",
             prefix, "'");
    }
    return found[0];
}

void pin(const Store &store, const Digest &id, bool pinned) {
    store.change([&](Transaction &change) {
        const auto row = change.index().find(id);
        if (!row || !in_trie(*row)) {
            fail(KVSEQ_ERR_ARGUMENT, id.hex(), " is not a stored prompt");
        }
        change.set_pinned(*row, pinned);
    });
}

void cut(Record &record, uint32_t count, const Shorten &shorten) {
    if (count < record.header.tokens.size()) {
        record.payload = shorten(record, count);
        record.header.raw_bytes = record.header.raw_bytes / record.header.tokens.size() * count;
        record.header.tokens.resize(count);
    }
}

size_t remove(const Store &store, const Digest &id, uint32_t from, const Shorten &shorten) {
    size_t count = 0;
    store.change([&](Transaction &change) {
        Index &index = change.index();
        for (const Row &child : index.children(id, from)) {
            count += change.erase(child.id);
        }
        for (auto row = index.find(id); row && row->kind != Kind::root && (row->id == id || !row->pinned);) {
            uint32_t needed = row->begin;
            for (const Row &child : index.children(row->id)) {
                needed = std::max(needed, child.begin);
            }
            if (needed > row->begin) {
                if (needed < row->end) {
                    for (const Row &delta : index.deltas_of(row->id)) {
                        count += change.erase(delta.id);
                    }
                    Record record = read_record(store.config().record(row->id));
                    cut(record, needed - row->begin, shorten);
                    change.set_pinned(*row, false);
                    change.put(record, row->heat);
                    ++count;
                }
                break;
            }
            count += change.erase(row->id);
            const uint32_t fork = row->begin;
            row = index.find(row->parent);
            if (row && row->end != fork) {
                break; // the parent goes on past the fork, as another entry
            }
        }
    });
    return count;
}

size_t purge(const Store &store) {
    size_t count = 0;
    if (!is_missing(store.config().folder())) {
        const auto erase_all = [&](Transaction &change) {
            // By the files, since one that is unreadable or unsupported may have no row.
            for (const Path &path : list_folder(store.config().folder())) {
                if (const auto id = Digest::parse(path.stem().string()); id && path == store.config().record(*id)) {
                    change.erase(*id);
                    ++count;
                }
            }
            change.index().clear_numbers();
        };
        store.change(erase_all, true);
    }
    return count;
}

size_t remove_with_profile(const Store &store, const Digest &profile) {
    size_t count = 0;
    store.change([&](Transaction &change) {
        for (const Row &row : change.index().all()) {
            count += row.profile == profile ? change.erase(row.id) : 0;
        }
    });
    return count;
}

Verdict verify(const Store &store, const Check &check) {
    Verdict verdict;
    if (is_missing(store.config().folder())) {
        return verdict;
    }
    // Reading everything can take minutes, so it is done without the lock.
    std::vector<Row> rows, suspects;
    store.query([&](Index &index) { rows = index.all(); });
    verdict.n_records = rows.size();
    for (const Row &row : rows) {
        try {
            const Header header = read_record(store.config().record(row.id), check).header;
            if (header.end() != row.end || header.level != row.level || header.kind != row.kind) {
                suspects.push_back(row);
            }
        } catch (const Error &error) {
            if (error.is_loss()) {
                suspects.push_back(row);
            } else {
                verdict.skipped.push_back(not_used(row.id, error));
            }
        }
    }
    const auto locked = [&](bool suspect, const std::function<void(Transaction &)> &body) {
        const Findings found = store.change_quietly(body, suspect, WriterLock::kLongPatience);
        verdict.repairs.insert(verdict.repairs.end(), found.repairs.begin(), found.repairs.end());
        verdict.skipped.insert(verdict.skipped.end(), found.skipped.begin(), found.skipped.end());
    };
    locked(false, [&](Transaction &change) {
        for (const Row &row : suspects) {
            change.remove_if_damaged(row.id, check);
        }
    });
    locked(true, [](Transaction &) {});
    std::sort(verdict.skipped.begin(), verdict.skipped.end());
    verdict.skipped.erase(std::unique(verdict.skipped.begin(), verdict.skipped.end()), verdict.skipped.end());
    return verdict;
}

} // namespace kvseq::store
