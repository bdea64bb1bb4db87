// The record at the top of an identity's trie. It holds the identity's parts and the probe's fingerprint. So an
// identity gets a second root when a new build of llama.cpp computes something else.
#pragma once

#include "model/identity.h"

namespace kvseq {

class Root {
  public:
    // The model's name and path are stored only so that `cache list` can show them.
    struct Description {
        std::string model_name;
        Path model_path;
        bool needs_checkpoints = false;
        Json fingerprint;
    };

    Root(const Identity &identity, const Description &description);

    // Roots can be evicted or purged at any time, so each operation looks again. One under an alias comes first.
    std::optional<Digest> find(const store::Store &store) const;
    // Returns nothing if the store has no room for it.
    std::optional<Digest> find_or_add(const store::Store &store) const;
    // The identity's name, which is the same in every store: for store::prefix_key().
    Digest name() const { return name_; }

  private:
    // What a search under the store's lock came across.
    struct Search {
        std::optional<Digest> id;
        bool met_other_fingerprint = false;
        std::optional<Error> unreadable;
    };

    bool is_described_by(const Json &payload) const;
    Search search_under_lock(const store::Store &store, store::Transaction &change) const;
    std::optional<Digest> add(const store::Store &store, store::Transaction &change) const;

    std::vector<Json> spellings_;
    Digest name_;
    Json fingerprint_;
    store::Record record_;
};

// A stored root's "identity", "name", "path", "checkpoints" and "probe"; an empty object if the record has gone.
Json describe_root(const store::Store &store, const Digest &id);

} // namespace kvseq
