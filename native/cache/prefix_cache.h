// One identity's entries in the store, and what of a prompt they can restore.
#pragma once

#include "cache/raw_chunk.h"
#include "cache/recent_paths.h"
#include "cache/resources.h"
#include "cache/root.h"
#include "engine/state_format.h"

namespace kvseq {

// What a lookup found for a prompt. A miss has length 0.
struct CacheHit {
    store::Match match;                   // as far as it can be restored
    std::optional<store::Row> checkpoint; // the one at the end of `match`, for a model that needs one
    size_t n_in_trie = 0;                 // the prompt's tokens that are stored, whether or not they can be restored
    // At the `replay` level, a longer path of records that hold tokens and no KV. It is visited, but not restored.
    std::vector<store::Link> replay_path;
    // For a whole prompt, its restore_limit(). `match` may be longer.
    size_t limit = SIZE_MAX;

    size_t length() const { return match.length(); }
    // The id of the record that it ends with, which stands for all before it; zero for a miss.
    Digest last_record() const;
};

// Threads may share one.
class PrefixCache {
  public:
    PrefixCache(std::shared_ptr<CacheResources> resources, const Identity &identity, const ModelFacts &facts,
                const Path &model_path, const StateFormat &format);

    CacheResources &resources() const { return *resources_; }
    const store::Store &store() const { return resources_->store; }
    const Identity &identity() const { return identity_; }
    const Root &root() const { return root_; }
    const StateFormat &format() const { return format_; }

    // The level that chunks are written at: `replay` if the model has no attention cache, so that they hold no KV.
    Level chunk_level() const;
    // The level that checkpoints are labelled with. Even one that is stored exactly may have been computed on lossy KV.
    Level checkpoint_level() const;
    // How to encode new KV, with the profile that is current now.
    codec::EncodeParams encode_params() const;

    // Whether new KV may go to the raw tier. It may not if compressing it takes more than a raw chunk records.
    bool may_store_raw() const;
    // What a raw chunk records of this cache. Its `ends` are left to the caller.
    RawChunk::Description describe_raw_chunks() const;

    // The longest prefix of `tokens` that can be restored.
    CacheHit lookup(const Tokens &tokens) const;
    // The longest stored path for `tokens`, among records that are no worse than `worst` and whose profiles load.
    store::Match match(const Digest &root_id, const Tokens &tokens, Level worst) const;
    // The last usable checkpoint along a path, whether it is stored or deferred.
    std::optional<store::Row> last_checkpoint(const store::Match &path) const;
    // Returns nothing if it cannot be read.
    std::optional<store::Record> read_checkpoint(const Digest &id, const store::PayloadCheck &check = {}) const;

  private:
    // Why the entries that need a profile cannot be used, if they cannot. This also warns of it.
    std::optional<Fault> profile_fault(const Digest &profile) const;

    const std::shared_ptr<CacheResources> resources_;
    const Identity identity_;
    const StateFormat format_;
    const Root root_;
    const codec::Geometry geometry_;
    const std::function<codec::Geometry(const state::Shape &)> window_geometry_;
    mutable RecentPaths recent_paths_;
};

} // namespace kvseq
