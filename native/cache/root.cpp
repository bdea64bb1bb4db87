#include "cache/root.h"

#include "base/log.h"
#include "cache/record_check.h"
#include "store/admission.h"

namespace kvseq {
namespace {

std::vector<store::Row> family(const store::Store &store, const Digest &id) {
    std::vector<store::Row> rows;
    store.query([&](store::Index &index) { rows = index.on_edge(store::family_of(id)); });
    return rows;
}

} // namespace

Root::Root(const Identity &identity, const ModelFacts &facts, const Path &model, StateFormat probe)
    : spellings_(identity.spellings()), name_(Identity::name_of(spellings_.back())), probe_(std::move(probe)) {
    const Json description{{"identity", identity.parts},
                           {"name", facts.name},
                           {"path", std::filesystem::absolute(model).string()},
                           {"checkpoints", probe_.rest != CheckpointKind::none},
                           {"probe", probe_.fingerprint}};
    record_.payload = View(dump(description)).copy();
    record_.header.kind = store::Kind::root;
    record_.header.id = name();
    const Digest variant = secure_digest(dump(probe_.fingerprint));
    std::copy_n(variant.bytes.begin(), 8, record_.header.id.bytes.begin() + 8);
}

bool Root::is_described_by(const Json &stored) const {
    return std::count(spellings_.begin(), spellings_.end(), stored.value("identity", Json())) &&
           probe_.resembles(stored.value("probe", Json::object()));
}

std::optional<Digest> Root::find(const store::Store &store) const {
    for (const Json &spelling : spellings_) {
        for (const store::Row &row : family(store, Identity::name_of(spelling))) {
            if (is_described_by(describe_root(store, row.id))) {
                return row.id;
            }
        }
    }
    return std::nullopt;
}

std::optional<Digest> Root::find_or_add(const store::Store &store) const {
    std::optional<Digest> found = find(store);
    if (found) {
        return found;
    }
    bool has_other_probe = false;
    std::optional<Error> unreadable;
    store.change([&](store::Transaction &change) {
        // Another process may have added one since; two roots would split the cache between them.
        for (const store::Row &row : change.index().on_edge(store::family_of(record_.header.id))) {
            try {
                if (is_described_by(json_in(store::read_record(store.config().record(row.id))))) {
                    found = row.id;
                    has_other_probe = false;
                    return;
                }
                has_other_probe = true;
            } catch (const Error &error) {
                if (error.fault() == Fault::unreadable) {
                    unreadable = error;
                    return;
                }
                change.remove_if_damaged(row.id, json_in);
            }
        }
        store::Record record = record_;
        record.header.id = store.unused_name(record.header.id);
        if (store::admit(change, record, store::prefix_key(name(), {}, 0), {}, 0)) {
            found = record.header.id;
        }
    });
    if (unreadable) {
        throw Error(*unreadable);
    }
    if (has_other_probe && found) {
        note(
            "llama.cpp now computes other values for this model than were stored, so its earlier entries are not used");
    }
    return found;
}

Json describe_root(const store::Store &store, const Digest &id) {
    Json description = Json::object();
    store.read(id, [&](const store::Record &record) { description = json_in(record); });
    return description;
}

} // namespace kvseq
