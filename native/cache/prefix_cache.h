// One identity's entries in the store: what is there for a prompt, and reading it. Threads may share one.
#pragma once

#include "base/background.h"
#include "cache/recent_paths.h"
#include "cache/root.h"
#include "model/profiles.h"
#include "store/deferred.h"

namespace kvseq {

// What all of a cache's shelves share. A thread that was left behind may keep it alive after the cache has gone.
struct CacheResources {
    const Settings settings;
    const store::Store store;
    Profiles profiles;
    store::DeferredCheckpoints deferred;
    std::atomic<double> shared_failed_at{0}; // by the store's clock
    const Background background;
    std::atomic<bool> is_closed{false};

    explicit CacheResources(const Settings &given) : settings(given), store(given.store()), profiles(given) {}
};

struct CacheHit {
    store::Match match;                   // as far as it can be restored
    std::optional<store::Row> checkpoint; // at its end, for a model that needs one
    size_t n_known = 0;                   // tokens that are in the trie, restorable or not
    std::vector<store::Link> replayed;    // a `replay` cache's own path, which is visited but cannot be restored

    size_t length() const { return match.length(); }
    // It stands for all before it. Zero if nothing was found.
    Digest last_record() const {
        if (checkpoint) {
            return checkpoint->id;
        }
        return match.path.empty() ? Digest() : match.path.back().id;
    }
};

// Chunks that were read, as the codec takes them.
struct LoadedChunks {
    std::vector<store::Record> records;
    std::vector<codec::ChunkView> chunks;

    size_t end() const { return chunks.empty() ? 0 : chunks.back().begin + chunks.back().used; }
    // Where the chunk begins that holds a position.
    size_t start_of(size_t position) const;
};

class PrefixCache {
  public:
    PrefixCache(const std::shared_ptr<CacheResources> &owner, const Identity &whose, const ModelFacts &facts,
                const Path &model, const StateFormat &probe);

    CacheResources &resources;
    const Identity identity;
    const Root root;
    const codec::Geometry geometry;
    const std::function<codec::Geometry(const state::Shape &)> window_geometry;

    const StateFormat &probe() const { return root.probe(); }
    // The level that its chunks are written at: `replay` if they hold no KV.
    Level level() const { return probe().layout ? resources.settings.level : Level::replay; }
    // The level of its checkpoints: even exact ones may have been computed on what was restored.
    Level checkpoint_level() const { return probe().layout ? std::min(level(), Level::compact) : Level::lossless; }

    // The longest stored path, and the last checkpoint along one, among records whose profiles can be had.
    store::Match match(const Digest &top, const Tokens &tokens, Level worst) const;
    std::optional<store::Row> checkpoint(const store::Match &path) const;
    // From memory or from the store; nothing if it cannot be read.
    std::optional<store::Record> read_checkpoint(const Digest &id, const store::Check &check = {}) const;
    CacheHit lookup(const Tokens &tokens) const;
    // What is needed to decode positions [first, last) of a path. It stops short of a record that cannot be read.
    LoadedChunks read(const store::Match &path, size_t first, size_t last) const;
    // Null if it cannot be read.
    std::shared_ptr<const codec::DeltaReference> read_base(const store::Match &path, uint32_t begin) const;
    // For when those positions failed to decode: reads all that they need, one record at a time, and so has what is
    // damaged removed. Returns false if it found a record that cannot be used.
    bool check(const store::Match &path, size_t first, size_t last) const;
    // Decodes the excerpt into a state for `sequence`, from the chunk that holds position `first`.
    state::Built decode(const LoadedChunks &loaded, const Tokens &tokens, size_t first, int32_t sequence, View trailer,
                        Pool &pool, const std::atomic<bool> &stop) const;
    // The same, into a state that starts where one of its chunks does.
    void decode_into(const state::Kv &out, const LoadedChunks &loaded, const Tokens &tokens, Pool &pool,
                     const std::atomic<bool> &stop) const;
    codec::EncodeParams encode_params() const;

  private:
    // Why entries of that profile cannot be used, which this also tells the user.
    std::optional<Fault> profile_fault(const Digest &profile) const;

    const std::shared_ptr<CacheResources> owner_;
    mutable RecentPaths recent_;
};

} // namespace kvseq
