// The record at the top of an identity's trie. It holds the identity's parts and its probe, so one
// identity has a second root when a new build of llama.cpp computes something else.
#pragma once

#include "llama/probe.h"
#include "model/identity.h"

namespace kvseq {

class Root {
  public:
    Root(const Identity &identity, const ModelFacts &facts, const Path &model, StateFormat probe);

    const StateFormat &probe() const { return probe_; }

    // Roots can be evicted or purged at any time, so each operation looks again. One under an alias comes first.
    std::optional<Digest> find(const store::Store &store) const;
    // Nothing if it is not admitted.
    std::optional<Digest> find_or_add(const store::Store &store) const;
    // The same in every store, for store::prefix_key().
    Digest name() const { return name_; }

  private:
    bool is_described_by(const Json &stored) const;

    std::vector<Json> spellings_;
    Digest name_;
    StateFormat probe_;
    store::Record record_;
};

// "identity", "name", "path" and "checkpoints"; an empty object if the record has gone.
Json describe_root(const store::Store &store, const Digest &id);

} // namespace kvseq
