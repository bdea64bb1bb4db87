#include "store/removal.h"

#include "base/error.h"
#include "base/files.h"
#include "store/index.h"
#include "store/transaction.h"

#include <algorithm>
#include <optional>

namespace kvseq::store {
namespace {

// Returns the position up to which other records need a record's tokens. If they need none, that is its `begin`.
uint32_t needed_end(Index &index, const Row &row) {
    uint32_t end = row.begin;
    for (const Row &child : index.children(row.id)) {
        end = std::max(end, child.begin);
    }
    return end;
}

// Rewrites a stored chunk so that it ends at `new_end`, and unpins it. Returns how many records were erased or
// shortened.
size_t shorten_stored_chunk(Transaction &change, const Row &chunk, uint32_t new_end, const ShortenPayload &shorten) {
    size_t n_erased = 0;
    for (const Row &delta : change.index().deltas_of(chunk.id)) {
        n_erased += change.erase(delta.id);
    }
    Record record = read_record(change.config().record(chunk.id));
    cut(record, new_end - chunk.begin, shorten);
    change.set_pinned(chunk, /*pinned=*/false);
    change.put(record, chunk.heat);
    return n_erased + 1;
}

// Returns the parent of a record that was erased, if the parent may have served only that record's entry.
std::optional<Row> parent_to_remove(Index &index, const Row &erased) {
    const std::optional<Row> parent = index.find(erased.parent);
    if (!parent || parent->pinned) {
        return std::nullopt;
    }
    if (parent->end != erased.begin) {
        return std::nullopt; // The parent goes on past the fork, and that is another entry.
    }
    return parent;
}

} // namespace

void pin(const Store &store, const Digest &id, bool pinned) {
    store.change([&](Transaction &change) {
        const std::optional<Row> row = change.index().find(id);
        if (!row || !row->is_in_trie()) {
            fail(KVSEQ_ERR_ARGUMENT, id.hex(), " is not a stored prompt");
        }
        change.set_pinned(*row, pinned);
    });
}

void cut(Record &record, uint32_t count, const ShortenPayload &shorten) {
    Header &header = record.header;
    if (count >= header.tokens.size()) {
        return;
    }
    record.payload = shorten(record, count);
    const uint64_t raw_bytes_per_token = header.raw_bytes / header.tokens.size();
    header.raw_bytes = raw_bytes_per_token * count;
    header.tokens.resize(count);
}

size_t remove(const Store &store, const Digest &id, uint32_t from, const ShortenPayload &shorten) {
    size_t n_changed = 0;
    store.change([&](Transaction &change) {
        Index &index = change.index();
        for (const Row &child : index.children(id, from)) {
            n_changed += change.erase(child.id);
        }

        std::optional<Row> row = index.find(id);
        while (row && row->kind != Kind::root) {
            const uint32_t end = needed_end(index, *row);
            if (end > row->begin) {
                // Another entry forks from this chunk, so it needs the tokens up to there, and all the earlier chunks.
                if (end < row->end) {
                    n_changed += shorten_stored_chunk(change, *row, end, shorten);
                }
                return;
            }
            n_changed += change.erase(row->id);
            row = parent_to_remove(index, *row);
        }
    });
    return n_changed;
}

size_t remove_with_profile(const Store &store, const Digest &profile) {
    size_t n_erased = 0;
    store.change([&](Transaction &change) {
        for (const Row &row : change.index().all()) {
            if (row.profile == profile) {
                n_erased += change.erase(row.id);
            }
        }
    });
    return n_erased;
}

size_t purge(const Store &store) {
    const Config &config = store.config();
    if (is_missing(config.first_folder())) {
        return 0;
    }
    size_t n_records = 0;
    const auto erase_all = [&](Transaction &change) {
        // This goes by the files, because a record that is unreadable or unsupported may have no row.
        for (const Path &path : config.list_files()) {
            const std::optional<Digest> id = Digest::parse(path.stem().string());
            if (id && path.extension() == ".rec") {
                change.erase(*id);
                config.files->remove(path); // Both folders may have a file of this name.
                ++n_records;
            }
        }
        change.index().clear_numbers();
        change.index().trim_requests(0);
    };
    store.change(erase_all, Reconcile::always);
    return n_records;
}

} // namespace kvseq::store
