#include "cache/prefix_cache.h"

#include "base/log.h"
#include "cache/record_check.h"
#include "cache/stored_draft.h"
#include "model/geometry.h"
#include "store/inventory.h"

namespace kvseq::host {

size_t Excerpt::start_of(size_t position) const {
    const auto holds_it = [&](const codec::Piece &piece) { return piece.begin + piece.used > position; };
    return std::find_if(pieces.begin(), pieces.end(), holds_it)->begin;
}

Shelf::Shelf(const std::shared_ptr<Library> &owner, const Identity &whose, const ModelFacts &facts, const Path &model,
             const Probe &probe)
    : library(*owner), identity(whose), root(whose, facts, model, probe),
      geometry(probe.layout ? geometry_of(facts, probe.layout->shape) : codec::Geometry()),
      window_geometry(host::window_geometry(facts)), owner_(owner) {}

std::optional<Fault> Shelf::profile_fault(const Digest &profile) const {
    const std::optional<Error> error = profile ? library.profiles.obstacle(profile) : std::nullopt;
    if (!error) {
        return std::nullopt;
    }
    library.store.complain(error->is_loss()
                               ? join("entries are not used: their profile ", profile.hex(), " is missing or damaged")
                               : join("entries are not used: ", error->what()));
    return error->fault();
}

store::Match Shelf::match(const Digest &top, const Tokens &tokens, Level worst) const {
    store::Filter filter{worst};
    bool met_unreadable = false;
    for (;;) { // until it finds a path that needs no further profile to be left out
        store::Match found = library.store.match(top, tokens, filter, recent_.start_for(top, worst, tokens));
        std::set<Digest> needed;
        for (const store::Link &link : found.path) {
            needed.insert(link.profile);
        }
        const size_t n_lacking = filter.lacking_profiles.size();
        for (const Digest &profile : needed) {
            if (const auto fault = profile_fault(profile)) {
                filter.lacking_profiles.insert(profile);
                met_unreadable |= fault == Fault::unreadable;
            }
        }
        if (filter.lacking_profiles.size() == n_lacking) {
            found.met_unreadable |= met_unreadable;
            recent_.remember(top, worst, tokens, found);
            return found;
        }
    }
}

std::optional<store::Row> Shelf::checkpoint(const store::Match &path) const {
    // Memory first: one that is written in between is then seen twice, and not missed.
    const std::optional<store::Row> deferred = library.deferred.last_on(path);
    store::Filter filter{checkpoint_level()};
    std::optional<store::Row> found = library.store.snapshot(path, filter);
    while (found && profile_fault(found->profile)) {
        filter.lacking_profiles.insert(found->profile);
        found = library.store.snapshot(path, filter);
    }
    return deferred && (!found || deferred->begin > found->begin) ? deferred : found;
}

std::optional<store::Record> Shelf::read_checkpoint(const Digest &id, const store::Check &check) const {
    if (const auto deferred = library.deferred.find(id)) {
        return *deferred;
    }
    return library.store.read(id, check);
}

Found Shelf::lookup(const Tokens &tokens) const {
    Found found;
    if (const auto top = root.find(library.store)) {
        found.match = match(*top, tokens, probe().layout ? checkpoint_level() : Level::replay);
        found.n_known = found.length();
        if (level() == Level::replay) {
            if (store::Match own = match(*top, tokens, Level::replay); own.length() > found.length()) {
                found.n_known = own.length();
                found.replayed = std::move(own.path);
            }
        }
    }
    if (probe().rest != Rest::none) {
        found.checkpoint = checkpoint(found.match);
        found.match.cut(found.checkpoint ? found.checkpoint->begin : 0);
    }
    return found;
}

Excerpt Shelf::read(const store::Match &path, size_t first, size_t last) const {
    Excerpt excerpt;
    std::map<std::tuple<Digest, uint32_t, uint32_t>, std::shared_ptr<const codec::Base>> bases;
    for (const store::Link &link : path.path) {
        if (link.end <= codec::segment_of(first) || link.begin >= last) {
            continue;
        }
        auto record = library.store.read(link.id, [](const store::Record &own) { codec::Payload::read(own.payload); });
        if (!record || record->header.end() < link.end) {
            break;
        }
        std::shared_ptr<const codec::Base> base;
        const Digest &id = record->header.base;
        if (const auto payload = id ? codec::Payload::read(record->payload) : codec::Payload(); payload.base_end) {
            auto &known = bases[{id, payload.base_begin, payload.base_end}];
            base = known = known ? known : read_base(library.store.path_to(id, payload.base_end), payload.base_begin);
            if (!base) {
                break;
            }
        }
        const auto count = static_cast<uint32_t>(record->header.tokens.size());
        const auto end = static_cast<uint32_t>(std::min<size_t>(link.end, last));
        const Bytes &payload = excerpt.records.emplace_back(std::move(*record)).payload;
        excerpt.pieces.push_back({link.begin, count, end - link.begin, payload, base});
    }
    return excerpt;
}

std::shared_ptr<const codec::Base> Shelf::read_base(const store::Match &path, uint32_t begin) const {
    if (std::any_of(path.path.begin(), path.path.end(), [](const store::Link &link) { return bool(link.base); })) {
        return nullptr;
    }
    const auto excerpt = std::make_shared<const Excerpt>(read(path, begin, path.length()));
    codec::Base base{store::tokens_of(library.store, path.path), excerpt->pieces, excerpt};
    const bool complete = path.length() && base.tokens.size() == path.length() && excerpt->end() == path.length();
    return complete ? std::make_shared<const codec::Base>(std::move(base)) : nullptr;
}

bool Shelf::check(const store::Match &path, size_t first, size_t last) const {
    std::vector<Digest> needed;
    std::set<Digest> bases;
    for (const store::Link &link : path.path) {
        if (link.end > codec::segment_of(first) && link.begin < last) {
            needed.push_back(link.id);
            bases.insert(link.base);
        }
    }
    for (const Digest &base : bases) {
        for (const store::Link &link : library.store.path_through(base).path) {
            needed.push_back(link.id);
        }
    }
    const store::Check decodes = record_check(library.profiles);
    return std::all_of(needed.begin(), needed.end(),
                       [&](const Digest &id) { return library.store.read(id, decodes).has_value(); });
}

state::Built Shelf::decode(const Excerpt &excerpt, const Tokens &tokens, size_t first, int32_t sequence, View trailer,
                           Pool &pool, const std::atomic<bool> &stop) const {
    state::Layout layout = probe().layout->for_range(sequence, tokens, excerpt.start_of(first), excerpt.end());
    layout.trailer = trailer.copy();
    state::Built built = state::build(layout);
    add_converter(built.kv);
    decode_into(built.kv, excerpt, tokens, pool, stop);
    return built;
}

void Shelf::decode_into(const state::Kv &out, const Excerpt &excerpt, const Tokens &tokens, Pool &pool,
                        const std::atomic<bool> &stop) const {
    for (size_t i = 0; i < excerpt.pieces.size();) { // one profile at a time, since each may read another draft
        const Digest id = excerpt.records[i].header.profile;
        std::vector<codec::Piece> pieces;
        std::vector<store::Link> wanted;
        for (; i < excerpt.pieces.size() && excerpt.records[i].header.profile == id; ++i) {
            const codec::Piece &piece = pieces.emplace_back(excerpt.pieces[i]);
            if (piece.begin >= out.begin) {
                wanted.push_back({{}, id, excerpt.records[i].header.base, {}, piece.begin, piece.begin + piece.used});
            }
        }
        const ProfilePointer profile = id && !wanted.empty() ? library.profiles.by_id(id) : nullptr;
        const bool is_drafted = profile && !profile->draft.layers.empty();
        const state::Built draft =
            is_drafted ? reconstruct_draft(*this, *profile, wanted, tokens, pool, stop) : state::Built();
        const codec::Hint hint{codec::Hint::Kind::draft, draft.kv};
        codec::decode(pieces, tokens, out, library.profiles.source(), pool, is_drafted ? &hint : nullptr, &stop);
    }
}

codec::Recipe Shelf::recipe() const {
    codec::Recipe recipe{level(), nullptr, 0, geometry};
    recipe.window_geometry = window_geometry;
    if (level() != Level::lossless) {
        use_profile(recipe, library.profiles.current(identity.profile_keys()));
    }
    return recipe;
}

} // namespace kvseq::host
