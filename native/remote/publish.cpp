#include "remote/publish.h"

#include "cache/compaction.h"
#include "cache/root.h"
#include "cache/shorten.h"
#include "model/profiles.h"
#include "remote/transfer.h"
#include "store/inventory.h"
#include "store/manifest.h"
#include "store/removal.h"

#include <set>

namespace kvseq {
namespace {

using ManifestItems = std::vector<store::Manifest::Item>;

[[noreturn]] void fail_as_gone() { fail(KVSEQ_ERR_IO, "a part of that prompt was evicted, or cannot be read"); }

// describe_root() of the root that a path hangs from.
Json describe_root_of(const store::Store &store, const store::Match &path) {
    if (path.path.empty()) {
        fail_as_gone();
    }
    const std::optional<store::Record> first = store.read(path.path.front().id);
    if (!first) {
        fail_as_gone();
    }
    Json root = describe_root(store, first->header.parent);
    if (!root.contains("identity")) {
        fail_as_gone();
    }
    return root;
}

// The level that the path restores at, or `replay` if it cannot be restored.
Level level_of(const store::Store &store, const store::Match &path, bool needs_checkpoint, Level worst) {
    const Level of_chunks = path.path.back().level;
    const std::optional<store::Row> checkpoint = store.last_checkpoint(path, {worst});
    if (!checkpoint) {
        return needs_checkpoint ? Level::replay : of_chunks;
    }
    if (of_chunks == Level::replay) {
        return checkpoint->level; // a recurrent model's chunks hold no KV
    }
    return std::max(of_chunks, checkpoint->level);
}

// The path's chunks, and then its checkpoints that are no worse than `level`. Their content is not yet known.
ManifestItems list_items(const store::Store &store, const store::Match &path, Level level) {
    ManifestItems items;
    for (const store::Link &link : path.path) {
        if (link.base) {
            fail(KVSEQ_ERR_ARGUMENT, "that prompt is stored as a delta of another, or of a draft, which it would need; "
                                     "store it with `kvseq warm --no-deltas` first");
        }
        items.push_back({link.id, /*content=*/{}, link.profile, store::Kind::chunk, link.begin, link.end});
    }
    store.query([&](store::Index &index) {
        items.resize(path.path.size()); // back to the chunks alone, if this runs a second time
        for (const store::Link &link : path.path) {
            for (const store::Row &row : index.children(link.id)) {
                if (row.kind == store::Kind::checkpoint && row.begin <= link.end && row.level <= level) {
                    items.push_back({row.id, /*content=*/{}, row.profile, row.kind, row.begin, row.begin});
                }
            }
        }
    });
    return items;
}

// Returns the path as it is once its raw chunks are compressed, with no profile that may not be published.
store::Match compress_raw_chunks(StoreOptions options, const store::Match &path) {
    options.is_self_contained = true;
    CacheResources resources(options, CacheOptions(), /*codec_threads=*/0);
    std::vector<store::Row> chunks;
    resources.store.query([&](store::Index &index) {
        chunks.clear();
        for (const store::Link &link : path.path) {
            if (const std::optional<store::Row> row = index.find(link.id); row && row->is_raw) {
                chunks.push_back(*row);
            }
        }
    });
    Pool pool(resources.n_threads);
    Compactor(resources, pool, resources.is_closed).compress(chunks);
    return resources.store.path_to(path.path.back().id, path.length());
}

store::Record read_item_record(const store::Store &store, const store::Manifest::Item &item) {
    std::optional<store::Record> record = store.read(item.id);
    if (!record || record->header.end() < item.end || record->header.coding == store::Coding::raw) {
        fail_as_gone();
    }
    return std::move(*record);
}

// The ids that a path's records have in the shared store, by their local ones.
using SharedIds = std::map<Digest, Digest>;

// Readers take two records of one id to decode alike. A chunk that was raw has an id that promises no such thing, so
// every record is named by its content again. For most, that gives the id that they have.
SharedIds name_by_content(const store::Store &store, const ManifestItems &items) {
    SharedIds ids;
    for (const store::Manifest::Item &item : items) {
        store::Record record = read_item_record(store, item);
        if (item.begin > 0) {
            record.header.parent = ids.at(record.header.parent);
        }
        record.name();
        ids[item.id] = record.header.id;
    }
    return ids;
}

// A record's file, without what is private to this store.
Bytes shared_object(const store::Store &store, const store::Manifest::Item &item, const SharedIds &ids) {
    store::Record record = read_item_record(store, item);
    store::cut(record, item.end - item.begin, shorten_chunk); // any further tokens are another prompt's
    record.header.id = ids.at(item.id);
    record.header.parent = item.begin == 0 ? Digest() : ids.at(record.header.parent); // each store has its own root
    Writer file{record.framing()};
    file.raw(record.payload);
    return std::move(file.bytes);
}

void upload_profiles(Transfer &transfer, const StoreOptions &options, const ManifestItems &items) {
    const Profiles profiles(options);
    std::set<Digest> needed;
    for (const store::Manifest::Item &item : items) {
        if (item.profile) {
            needed.insert(item.profile);
        }
    }
    for (const Digest &id : needed) {
        if (ProfileOrigin::of(profiles.path_of(id)).is_private && !options.publishes_profile) {
            fail(KVSEQ_ERR_ARGUMENT, "that prompt needs a private profile, which was fitted on your prompts; store and "
                                     "publish it with `kvseq warm --shared`, or allow that with --publish-profile");
        }
    }
    for (const Digest &id : needed) {
        const InputFile file(profiles.path_of(id));
        transfer.put_if_different(store::profile_name(id), file.read(0, file.size()));
    }
}

// Sets each item's content, and gives it its shared id.
void upload_records(Transfer &transfer, const store::Store &store, ManifestItems &items) {
    const SharedIds ids = name_by_content(store, items);
    Transfer::in_parallel(items.size(), [&](size_t i) {
        Bytes object = shared_object(store, items[i], ids);
        items[i].id = ids.at(items[i].id);
        items[i].content = digest(object);
        transfer.put_if_different(store::record_name(items[i].content), std::move(object));
    });
}

// Each mark's manifest reaches as far as the next mark.
void upload_manifests(Transfer &transfer, const Json &root, Level level, const Tokens &tokens,
                      const ManifestItems &items) {
    const Digest identity_name = Identity::name_of(root.at("identity"));
    const std::vector<uint32_t> marks = store::marks_of(tokens.size());
    Transfer::in_parallel(marks.size(), [&](size_t i) {
        const uint32_t mark = marks[i];
        const uint32_t next_mark = i + 1 < marks.size() ? marks[i + 1] : mark;
        store::Manifest manifest;
        manifest.probe = dump(root.at("probe"));
        manifest.tail.assign(tokens.begin() + mark, tokens.begin() + next_mark);
        for (const store::Manifest::Item &item : items) {
            if (item.begin < next_mark || item.end == next_mark) {
                manifest.items.push_back(item);
            }
        }
        transfer.put_if_different(store::manifest_name(identity_name, level, tokens, mark), manifest.write());
    });
}

} // namespace

Json publish(const StoreOptions &options, const store::Match &path, Level worst) {
    const store::Store store = options.open();
    const Tokens tokens = store::tokens_of(store, path.path);
    const Json root = describe_root_of(store, path);
    if (tokens.size() != path.length()) {
        fail_as_gone();
    }
    if (store::marks_of(tokens.size()).empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "that prompt is too short to share");
    }
    const Level level = level_of(store, path, root.value("checkpoints", false), worst);
    if (level == Level::replay) {
        fail(KVSEQ_ERR_ARGUMENT, "that prompt has no KV that could be restored");
    }

    Transfer transfer(options, Transfer::kCommandTimeout);
    const store::Match compressed = compress_raw_chunks(options, path);
    if (compressed.length() != path.length()) {
        fail_as_gone();
    }
    ManifestItems items = list_items(store, compressed, level);
    upload_profiles(transfer, options, items);
    upload_records(transfer, store, items);
    upload_manifests(transfer, root, level, tokens, items);
    return {{"tokens", tokens.size()}, {"level", name_of(level)}, {"bytes_sent", transfer.bytes_sent()}};
}

} // namespace kvseq
