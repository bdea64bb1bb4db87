#include "cache/prefix_cache.h"

#include "base/log.h"
#include "cache/record_check.h"
#include "cache/stored_draft.h"
#include "model/geometry.h"
#include "store/inventory.h"

namespace kvseq {

size_t LoadedChunks::start_of(size_t position) const {
    const auto holds_it = [&](const codec::ChunkView &chunk) { return chunk.begin + chunk.used > position; };
    return std::find_if(chunks.begin(), chunks.end(), holds_it)->begin;
}

PrefixCache::PrefixCache(const std::shared_ptr<CacheResources> &owner, const Identity &whose, const ModelFacts &facts,
                         const Path &model, const StateFormat &probe)
    : resources(*owner), identity(whose), root(whose, facts, model, probe),
      geometry(probe.layout ? geometry_of(facts, probe.layout->shape) : codec::Geometry()),
      window_geometry(kvseq::window_geometry(facts)), owner_(owner) {}

std::optional<Fault> PrefixCache::profile_fault(const Digest &profile) const {
    const std::optional<Error> error = profile ? resources.profiles.obstacle(profile) : std::nullopt;
    if (!error) {
        return std::nullopt;
    }
    resources.store.complain(error->is_loss()
                                 ? join("entries are not used: their profile ", profile.hex(), " is missing or damaged")
                                 : join("entries are not used: ", error->what()));
    return error->fault();
}

store::Match PrefixCache::match(const Digest &top, const Tokens &tokens, Level worst) const {
    store::Filter filter{worst};
    bool met_unreadable = false;
    for (;;) { // until it finds a path that needs no further profile to be left out
        store::Match found = resources.store.match(top, tokens, filter, recent_.start_for(top, worst, tokens));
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

std::optional<store::Row> PrefixCache::checkpoint(const store::Match &path) const {
    // Memory first: one that is written in between is then seen twice, and not missed.
    const std::optional<store::Row> deferred = resources.deferred.last_on(path);
    store::Filter filter{checkpoint_level()};
    std::optional<store::Row> found = resources.store.snapshot(path, filter);
    while (found && profile_fault(found->profile)) {
        filter.lacking_profiles.insert(found->profile);
        found = resources.store.snapshot(path, filter);
    }
    return deferred && (!found || deferred->begin > found->begin) ? deferred : found;
}

std::optional<store::Record> PrefixCache::read_checkpoint(const Digest &id, const store::Check &check) const {
    if (const auto deferred = resources.deferred.find(id)) {
        return *deferred;
    }
    return resources.store.read(id, check);
}

CacheHit PrefixCache::lookup(const Tokens &tokens) const {
    CacheHit found;
    if (const auto top = root.find(resources.store)) {
        found.match = match(*top, tokens, probe().layout ? checkpoint_level() : Level::replay);
        found.n_known = found.length();
        if (level() == Level::replay) {
            if (store::Match own = match(*top, tokens, Level::replay); own.length() > found.length()) {
                found.n_known = own.length();
                found.replayed = std::move(own.path);
            }
        }
    }
    if (probe().rest != CheckpointKind::none) {
        found.checkpoint = checkpoint(found.match);
        found.match.cut(found.checkpoint ? found.checkpoint->begin : 0);
    }
    return found;
}

LoadedChunks PrefixCache::read(const store::Match &path, size_t first, size_t last) const {
    LoadedChunks loaded;
    std::map<std::tuple<Digest, uint32_t, uint32_t>, std::shared_ptr<const codec::DeltaReference>> bases;
    for (const store::Link &link : path.path) {
        if (link.end <= codec::segment_of(first) || link.begin >= last) {
            continue;
        }
        auto record =
            resources.store.read(link.id, [](const store::Record &own) { codec::Payload::read(own.payload); });
        if (!record || record->header.end() < link.end) {
            break;
        }
        std::shared_ptr<const codec::DeltaReference> base;
        const Digest &id = record->header.base;
        if (const auto payload = id ? codec::Payload::read(record->payload) : codec::Payload(); payload.base_end) {
            auto &known = bases[{id, payload.base_begin, payload.base_end}];
            base = known = known ? known : read_base(resources.store.path_to(id, payload.base_end), payload.base_begin);
            if (!base) {
                break;
            }
        }
        const auto count = static_cast<uint32_t>(record->header.tokens.size());
        const auto end = static_cast<uint32_t>(std::min<size_t>(link.end, last));
        const Bytes &payload = loaded.records.emplace_back(std::move(*record)).payload;
        loaded.chunks.push_back({link.begin, count, end - link.begin, payload, base});
    }
    return loaded;
}

std::shared_ptr<const codec::DeltaReference> PrefixCache::read_base(const store::Match &path, uint32_t begin) const {
    if (std::any_of(path.path.begin(), path.path.end(), [](const store::Link &link) { return bool(link.base); })) {
        return nullptr;
    }
    const auto loaded = std::make_shared<const LoadedChunks>(read(path, begin, path.length()));
    codec::DeltaReference base{store::tokens_of(resources.store, path.path), loaded->chunks, loaded};
    const bool complete = path.length() && base.tokens.size() == path.length() && loaded->end() == path.length();
    return complete ? std::make_shared<const codec::DeltaReference>(std::move(base)) : nullptr;
}

bool PrefixCache::check(const store::Match &path, size_t first, size_t last) const {
    std::vector<Digest> needed;
    std::set<Digest> bases;
    for (const store::Link &link : path.path) {
        if (link.end > codec::segment_of(first) && link.begin < last) {
            needed.push_back(link.id);
            bases.insert(link.base);
        }
    }
    for (const Digest &base : bases) {
        for (const store::Link &link : resources.store.path_through(base).path) {
            needed.push_back(link.id);
        }
    }
    const store::Check decodes = record_check(resources.profiles);
    return std::all_of(needed.begin(), needed.end(),
                       [&](const Digest &id) { return resources.store.read(id, decodes).has_value(); });
}

state::Built PrefixCache::decode(const LoadedChunks &loaded, const Tokens &tokens, size_t first, int32_t sequence,
                                 View trailer, Pool &pool, const std::atomic<bool> &stop) const {
    state::Layout layout = probe().layout->for_range(sequence, tokens, loaded.start_of(first), loaded.end());
    layout.trailer = trailer.copy();
    state::Built built = state::build(layout);
    add_converter(built.kv);
    decode_into(built.kv, loaded, tokens, pool, stop);
    return built;
}

void PrefixCache::decode_into(const state::Kv &out, const LoadedChunks &loaded, const Tokens &tokens, Pool &pool,
                              const std::atomic<bool> &stop) const {
    for (size_t i = 0; i < loaded.chunks.size();) { // one profile at a time, since each may read another draft
        const Digest id = loaded.records[i].header.profile;
        std::vector<codec::ChunkView> chunks;
        std::vector<store::Link> wanted;
        for (; i < loaded.chunks.size() && loaded.records[i].header.profile == id; ++i) {
            const codec::ChunkView &chunk = chunks.emplace_back(loaded.chunks[i]);
            if (chunk.begin >= out.begin) {
                wanted.push_back({{}, id, loaded.records[i].header.base, {}, chunk.begin, chunk.begin + chunk.used});
            }
        }
        const ProfilePointer profile = id && !wanted.empty() ? resources.profiles.by_id(id) : nullptr;
        const bool is_drafted = profile && !profile->draft.layers.empty();
        const state::Built draft =
            is_drafted ? reconstruct_draft(*this, *profile, wanted, tokens, pool, stop) : state::Built();
        const codec::SideInformation side_information{codec::SideInformation::Kind::draft, draft.kv};
        codec::decode(chunks, tokens, out, resources.profiles.source(), pool, is_drafted ? &side_information : nullptr,
                      &stop);
    }
}

codec::EncodeParams PrefixCache::encode_params() const {
    codec::EncodeParams encode_params{level(), nullptr, 0, geometry};
    encode_params.window_geometry = window_geometry;
    if (level() != Level::lossless) {
        use_profile(encode_params, resources.profiles.current(identity.profile_keys()));
    }
    return encode_params;
}

} // namespace kvseq
