#include "cache/root.h"

#include "base/log.h"
#include "cache/record_check.h"
#include "engine/state_format.h"
#include "store/admission.h"

namespace kvseq {
namespace {

// The first half names the identity, so that the index can list all of its roots. The second tells them apart.
Digest root_id(const Digest &identity_name, const Json &fingerprint) {
    constexpr size_t kHalf = sizeof(Digest) / 2;
    Digest id = identity_name;
    const Digest of_fingerprint = secure_digest(dump(fingerprint));
    std::copy_n(of_fingerprint.bytes.begin(), kHalf, id.bytes.begin() + kHalf);
    return id;
}

std::vector<store::Row> roots_named(const store::Store &store, const Digest &identity_name) {
    std::vector<store::Row> rows;
    store.query([&](store::Index &index) { rows = index.on_edge(store::family_of(identity_name)); });
    return rows;
}

} // namespace

Root::Root(const Identity &identity, const Description &description)
    : spellings_(identity.spellings()), name_(Identity::name_of(identity.parts)),
      fingerprint_(description.fingerprint) {
    const Json payload{{"identity", identity.parts},
                       {"name", description.model_name},
                       {"path", std::filesystem::absolute(description.model_path).string()},
                       {"checkpoints", description.needs_checkpoints},
                       {"probe", fingerprint_}};
    record_.header.kind = store::Kind::root;
    record_.header.id = root_id(name_, fingerprint_);
    record_.payload = View(dump(payload)).copy();
}

bool Root::is_described_by(const Json &payload) const {
    const Json identity = payload.value("identity", Json());
    const bool is_same_identity = std::find(spellings_.begin(), spellings_.end(), identity) != spellings_.end();
    return is_same_identity && fingerprints_match(fingerprint_, payload.value("probe", Json::object()));
}

std::optional<Digest> Root::find(const store::Store &store) const {
    for (const Json &spelling : spellings_) {
        for (const store::Row &row : roots_named(store, Identity::name_of(spelling))) {
            if (is_described_by(describe_root(store, row.id))) {
                return row.id;
            }
        }
    }
    return std::nullopt;
}

Root::Search Root::search_under_lock(const store::Store &store, store::Transaction &change) const {
    Search search;
    for (const store::Row &row : change.index().on_edge(store::family_of(name_))) {
        try {
            if (is_described_by(json_payload(store::read_record(store.config().record(row.id))))) {
                search.id = row.id;
                return search;
            }
            search.met_other_fingerprint = true;
        } catch (const Error &error) {
            if (error.fault() == Fault::unreadable) {
                search.unreadable = error;
                return search;
            }
            change.remove_if_damaged(row.id, json_payload);
        }
    }
    return search;
}

std::optional<Digest> Root::add(const store::Store &store, store::Transaction &change) const {
    store::Record record = record_;
    record.header.id = store.unused_id(record.header.id);
    const Digest key = store::prefix_key(name_, {}, 0);
    if (!store::admit(change, record, key, {}, /*earlier_bytes=*/0)) {
        return std::nullopt;
    }
    return record.header.id;
}

std::optional<Digest> Root::find_or_add(const store::Store &store) const {
    if (const std::optional<Digest> id = find(store)) {
        return id;
    }
    Search search;
    std::optional<Digest> added;
    store.change([&](store::Transaction &change) {
        // Another process may have added one since, and two roots would split the cache between them. For the same
        // reason, none is added beside one that cannot be read.
        search = search_under_lock(store, change);
        if (!search.id && !search.unreadable) {
            added = add(store, change);
        }
    });
    if (search.unreadable) {
        throw Error(*search.unreadable);
    }
    if (search.id) {
        return search.id;
    }
    if (added && search.met_other_fingerprint) {
        note(
            "llama.cpp now computes other values for this model than were stored, so its earlier entries are not used");
    }
    return added;
}

Json describe_root(const store::Store &store, const Digest &id) {
    Json description = Json::object();
    // Parsing within the check has a root whose payload is damaged removed.
    store.read(id, [&](const store::Record &record) { description = json_payload(record); });
    return description;
}

} // namespace kvseq
