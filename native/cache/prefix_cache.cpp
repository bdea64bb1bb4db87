#include "cache/prefix_cache.h"

#include "base/media.h"
#include "model/geometry.h"

namespace kvseq {
namespace {

std::set<Digest> profiles_along(const store::Match &match) {
    std::set<Digest> profiles;
    for (const store::Link &link : match.path) {
        profiles.insert(link.profile);
    }
    return profiles;
}

} // namespace

Digest CacheHit::last_record() const {
    if (checkpoint) {
        return checkpoint->id;
    }
    return match.path.empty() ? Digest() : match.path.back().id;
}

PrefixCache::PrefixCache(std::shared_ptr<CacheResources> resources, const Identity &identity, const ModelFacts &facts,
                         const Path &model_path, const StateFormat &format)
    : resources_(std::move(resources)), identity_(identity), format_(format),
      root_(identity, {facts.name, model_path, format.needs_checkpoints(), format.fingerprint}),
      geometry_(format.attention ? geometry_of(facts, format.attention->shape) : codec::Geometry()),
      window_geometry_(window_geometry_of(facts)) {}

Level PrefixCache::chunk_level() const { return format_.attention ? resources_->options.level : Level::replay; }

Level PrefixCache::checkpoint_level() const {
    return format_.attention ? std::min(chunk_level(), Level::compact) : Level::lossless;
}

codec::EncodeParams PrefixCache::encode_params() const {
    codec::EncodeParams params;
    params.level = chunk_level();
    params.geometry = geometry_;
    params.window_geometry = window_geometry_;
    if (params.level != Level::lossless && format_.is_basis_known) {
        use_profile(params, resources_->profiles.current(identity_.profile_keys()));
    }
    return params;
}

bool PrefixCache::may_store_raw() const {
    const CacheOptions &options = resources_->options;
    const StoreOptions &store_options = resources_->store_options;
    return !options.makes_deltas && options.predictor == Predictor::linear && store_options.profile.empty() &&
           !store_options.is_self_contained;
}

RawChunk::Description PrefixCache::describe_raw_chunks() const {
    RawChunk::Description description;
    description.shape = format_.attention->shape;
    description.geometry = geometry_;
    if (format_.is_basis_known) {
        description.profile_keys = identity_.profile_keys();
    }
    return description;
}

CacheHit PrefixCache::lookup(const Tokens &tokens) const {
    CacheHit hit;
    if (const std::optional<Digest> root_id = root_.find(store())) {
        // A cache at `replay` writes no KV, but it restores what others have written, at any level.
        const Level worst = format_.attention ? std::min(chunk_level(), Level::compact) : Level::replay;
        hit.match = match(*root_id, tokens, worst);
        hit.match.cut(outside_media(tokens, hit.length()));
        hit.n_in_trie = hit.length();
        if (chunk_level() == Level::replay) {
            store::Match tokens_only = match(*root_id, tokens, Level::replay);
            if (tokens_only.length() > hit.length()) {
                hit.n_in_trie = tokens_only.length();
                hit.replay_path = std::move(tokens_only.path);
            }
        }
    }
    if (format_.needs_checkpoints()) {
        hit.checkpoint = last_checkpoint(hit.match);
        hit.match.cut(hit.checkpoint ? hit.checkpoint->begin : 0);
    }
    return hit;
}

// Only a path that was found tells which profiles matter. So this searches again whenever one of them fails to load.
store::Match PrefixCache::match(const Digest &root_id, const Tokens &tokens, Level worst) const {
    store::Filter filter{worst, resources_->profiles.hidden_ids()};
    bool met_unreadable_profile = false;
    while (true) {
        store::Match found = store().match(root_id, tokens, filter, recent_paths_.start_for(root_id, worst, tokens));
        const size_t n_excluded_before = filter.missing_profiles.size();
        for (const Digest &profile : profiles_along(found)) {
            if (const std::optional<Fault> fault = profile_fault(profile)) {
                filter.missing_profiles.insert(profile);
                met_unreadable_profile = met_unreadable_profile || fault == Fault::unreadable;
            }
        }
        if (filter.missing_profiles.size() == n_excluded_before) {
            found.met_unreadable = found.met_unreadable || met_unreadable_profile;
            recent_paths_.remember(root_id, worst, tokens, found);
            return found;
        }
    }
}

std::optional<store::Row> PrefixCache::last_checkpoint(const store::Match &path) const {
    // Memory comes first: a checkpoint that is written to the store in between is then seen twice, and not missed.
    const std::optional<store::Row> deferred = resources_->deferred_checkpoints.last_on(path);
    store::Filter filter{checkpoint_level()};
    std::optional<store::Row> stored = store().last_checkpoint(path, filter);
    while (stored && profile_fault(stored->profile)) {
        filter.missing_profiles.insert(stored->profile);
        stored = store().last_checkpoint(path, filter);
    }
    if (deferred && (!stored || deferred->begin > stored->begin)) {
        return deferred;
    }
    return stored;
}

std::optional<store::Record> PrefixCache::read_checkpoint(const Digest &id, const store::PayloadCheck &check) const {
    if (const auto deferred = resources_->deferred_checkpoints.find(id)) {
        return *deferred;
    }
    return store().read(id, check);
}

std::optional<Fault> PrefixCache::profile_fault(const Digest &profile) const {
    if (!profile) {
        return std::nullopt;
    }
    const std::optional<Error> error = resources_->profiles.load_error(profile);
    if (!error) {
        return std::nullopt;
    }
    if (error->is_loss()) {
        store().warn_once(join("entries are not used: their profile ", profile.hex(), " is missing or damaged"));
    } else {
        store().warn_once(join("entries are not used: ", error->what()));
    }
    return error->fault();
}

} // namespace kvseq
