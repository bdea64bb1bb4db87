#include "host/shelf.h"

#include "base/log.h"
#include "host/values.h"
#include "store/inventory.h"

namespace kvseq::host {

Shelf::Shelf(Library &owner, const Identity &whose, const ModelFacts &facts, const Path &model, const Probe &probe)
    : library(owner), identity(whose), root(whose, facts, model, probe),
      geometry(probe.layout ? geometry_of(facts, probe.layout->shape) : codec::Geometry()),
      window_geometry(host::window_geometry(facts)) {}

bool Shelf::keeps(const Digest &id, const Digest &profile) const {
    if (!profile || library.profiles.has(profile)) {
        return true;
    }
    warn("dropping entries whose profile ", profile.hex(), " is missing or damaged");
    library.store.erase(id);
    return false;
}

store::Match Shelf::match(const Digest &top, const Tokens &tokens, Level worst) const {
    store::Match found = library.store.match(top, tokens, worst);
    Digest checked;
    for (const store::Link link : found.path) {
        if (link.profile != checked && !keeps(link.id, link.profile)) {
            found.cut(link.begin);
            break;
        }
        checked = link.profile;
    }
    return found;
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
        found.checkpoint = library.store.snapshot(found.match, checkpoint_level());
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
        auto record = library.store.read(link.id);
        if (!record || record->header.end() < link.end) {
            break;
        }
        std::shared_ptr<const codec::Base> base;
        if (const Digest &id = record->header.base) {
            const codec::Payload payload = codec::Payload::read(record->payload);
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

state::Built Shelf::decode(const Excerpt &excerpt, const Tokens &tokens, size_t first, int32_t sequence, View trailer,
                           Pool &pool) const {
    const auto holds_first = [&](const codec::Piece &piece) { return piece.begin + piece.used > first; };
    const size_t begin = std::find_if(excerpt.pieces.begin(), excerpt.pieces.end(), holds_first)->begin;
    state::Layout layout = probe().layout->for_range(sequence, tokens, begin, excerpt.end());
    layout.trailer = trailer.copy();
    state::Built built = state::build(layout);
    add_converter(built.kv);
    codec::decode(excerpt.pieces, tokens, built.kv, library.profiles.source(), pool);
    return built;
}

codec::Recipe Shelf::recipe() const {
    codec::Recipe recipe{level(), nullptr, 0, geometry};
    recipe.window_geometry = window_geometry;
    if (level() != Level::lossless) {
        use_profile(recipe, library.profiles.current(identity.profile_key()));
    }
    return recipe;
}

} // namespace kvseq::host
