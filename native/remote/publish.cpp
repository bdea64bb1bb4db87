#include "remote/publish.h"

#include "cache/root.h"
#include "model/profiles.h"
#include "remote/transfer.h"
#include "store/inventory.h"
#include "store/manifest.h"

#include <set>

namespace kvseq {
namespace {

using Item = store::Manifest::Item;

[[noreturn]] void fail_as_gone() { fail(KVSEQ_ERR_IO, "a part of that prompt was evicted, or cannot be read"); }

// The path's chunks, and then its checkpoints that are no worse than `level`.
std::vector<Item> items_of(const store::Store &store, const store::Match &match, Level level) {
    std::vector<Item> items;
    for (const store::Link &link : match.path) {
        if (link.base) {
            fail(KVSEQ_ERR_ARGUMENT,
                 "that prompt is stored as a delta of another, or of a draft, which it would need; ",
                 "store it with `kvseq warm --no-deltas` first");
        }
        items.push_back({link.id, {}, link.profile, store::Kind::chunk, link.begin, link.end});
    }
    store.query([&](store::Index &index) {
        for (const store::Link &link : match.path) {
            for (const store::Row &row : index.children(link.id)) {
                if (row.kind == store::Kind::snapshot && row.begin <= link.end && row.level <= level) {
                    items.push_back({row.id, {}, row.profile, row.kind, row.begin, row.begin});
                }
            }
        }
    });
    return items;
}

// A chunk's further tokens are another prompt's, and the first one's parent is this machine's own root.
Bytes object_of(const store::Store &store, const Item &item) {
    auto record = store.read(item.id);
    if (!record || record->header.end() < item.end) {
        fail_as_gone();
    }
    store::cut(*record, item.end - item.begin, shorten_chunk);
    record->header.parent = item.begin == 0 ? Digest() : record->header.parent;
    Writer file{record->framing()};
    file.raw(record->payload);
    return std::move(file.bytes);
}

} // namespace

Bytes shorten_chunk(const store::Record &record, uint32_t count) {
    const auto stored = static_cast<uint32_t>(record.header.tokens.size());
    return record.payload.empty() ? Bytes() : codec::shorten({record.header.begin, stored, count, record.payload});
}

Json publish(const Settings &settings, const store::Match &match) {
    const store::Store store = settings.store();
    const Tokens tokens = store::tokens_of(store, match.path);
    const auto first = match.path.empty() ? std::nullopt : store.read(match.path[0].id);
    const Json root = first ? describe_root(store, first->header.parent) : Json::object();
    if (!root.contains("identity") || tokens.size() != match.length()) {
        fail_as_gone();
    }
    // A recurrent model's chunks hold no KV, and its checkpoints are lossless.
    const auto checkpoint = store.snapshot(match, {settings.level});
    const Level own = match.path.back().level;
    const Level level = !checkpoint ? own : own == Level::replay ? checkpoint->level : std::max(own, checkpoint->level);
    const std::vector<uint32_t> marks = store::marks_of(tokens.size());
    if (level == Level::replay || marks.empty() || (!checkpoint && root.value("checkpoints", false))) {
        fail(KVSEQ_ERR_ARGUMENT, "that prompt ",
             marks.empty() ? "is too short to share" : "has no KV that could be restored");
    }

    std::vector<Item> items = items_of(store, match, level);
    Transfer transfer(settings, Transfer::kCommandSeconds);
    std::set<Digest> needed;
    for (const Item &item : items) {
        if (item.profile && needed.insert(item.profile).second) {
            const InputFile file(Profiles(settings).path_of(item.profile));
            transfer.put_if_new(store::profile_name(item.profile), file.read(0, file.size()));
        }
    }
    Transfer::each(items.size(), [&](size_t i) {
        Bytes object = object_of(store, items[i]);
        items[i].content = digest(object);
        transfer.put_if_new(store::record_name(items[i].content), std::move(object));
    });
    const Digest identity = Identity::name_of(root["identity"]);
    Transfer::each(marks.size(), [&](size_t i) {
        const uint32_t reach = marks[std::min(i + 1, marks.size() - 1)];
        store::Manifest manifest{dump(root.at("probe")), {tokens.begin() + marks[i], tokens.begin() + reach}, {}};
        std::copy_if(items.begin(), items.end(), std::back_inserter(manifest.items),
                     [&](const Item &item) { return item.begin < reach || item.end == reach; });
        transfer.put_if_new(store::manifest_name(identity, level, tokens, marks[i]), manifest.write());
    });
    return {{"tokens", tokens.size()}, {"level", name_of(level)}, {"bytes_sent", transfer.bytes_sent()}};
}

} // namespace kvseq
