#include "host/root.h"

#include "base/log.h"

namespace kvseq::host {
namespace {

std::vector<store::Row> family(const store::Store &store, const Digest &id) {
    std::vector<store::Row> rows;
    store.query([&](store::Index &index) { rows = index.on_edge(store::family_of(id)); });
    return rows;
}

} // namespace

Root::Root(const Identity &identity, const ModelFacts &facts, const Path &model, Probe probe)
    : parts_(identity.parts), probe_(std::move(probe)) {
    const Json description{{"identity", parts_},
                           {"name", facts.name},
                           {"path", std::filesystem::absolute(model).string()},
                           {"checkpoints", probe_.rest != Rest::none},
                           {"probe", probe_.fingerprint}};
    record_.payload = View(dump(description)).copy();
    record_.header.kind = store::Kind::root;
    record_.header.id = Identity::name_of(parts_);
    const Digest variant = secure_digest(dump(probe_.fingerprint));
    std::copy_n(variant.bytes.begin(), 8, record_.header.id.bytes.begin() + 8);
}

bool Root::is_described_by(const Json &stored) const {
    return stored.value("identity", Json()) == parts_ && probe_.resembles(stored.value("probe", Json::object()));
}

std::optional<Digest> Root::find(const store::Store &store) const {
    for (const store::Row &row : family(store, record_.header.id)) {
        if (is_described_by(describe_root(store, row.id))) {
            return row.id;
        }
    }
    return std::nullopt;
}

std::optional<Digest> Root::find_or_add(const store::Store &store) const {
    std::optional<Digest> found = find(store);
    if (found) {
        return found;
    }
    bool changed = false;
    store.change([&](store::Transaction &change) {
        // Another process may have added one since; two roots would split the cache between them.
        for (const store::Row &row : change.index().on_edge(store::family_of(record_.header.id))) {
            try {
                if (is_described_by(Json::parse(store::read_record(store.config().record(row.id)).payload))) {
                    found = row.id;
                    return;
                }
                changed = true;
            } catch (const Error &) {
                change.examine(row.id);
            }
        }
        if (change.make_room(record_.framing().size() + record_.payload.size(), {}, INFINITY)) {
            change.put(record_);
            found = record_.header.id;
        }
    });
    if (changed && found == record_.header.id) {
        note(
            "llama.cpp now computes other values for this model than were stored, so its earlier entries are not used");
    }
    return found;
}

Json describe_root(const store::Store &store, const Digest &id) {
    const auto record = store.read(id);
    const Json parsed = record ? Json::parse(record->payload, nullptr, false) : Json();
    return parsed.is_object() ? parsed : Json::object();
}

} // namespace kvseq::host
