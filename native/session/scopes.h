// Each namespace and set of LoRAs has an identity of its own, and so its own caches. This finds those of a request.
#pragma once

#include "cache/trie_drafter.h"
#include "session/host_context.h"

#include <list>

namespace kvseq {

struct Scope {
    std::shared_ptr<const PrefixCache> target_cache;
    std::shared_ptr<const PrefixCache> draft_cache;       // null if there is no draft model
    std::shared_ptr<const PrefixCache> approximate_cache; // the target's, for what was computed on approximate KV
    TrieDrafter trie_drafter;
    // The tokens of the last few saves, the newest first. The store may not have them yet, or only in pieces.
    std::list<Tokens> recent_sequences;

    void remember(const Tokens &sequence);
};

// Keeps the scopes that were used last. It borrows the contexts and the digests.
class Scopes {
  public:
    Scopes(std::shared_ptr<CacheResources> resources, const HostContext &target, FileDigests &files);

    // The target's, with the options that it was attached with.
    const Identity &attached_identity() const { return attached_identity_; }
    // Forgets the scopes so far, which have no cache for it.
    void set_draft_model(const HostContext &draft_model);
    // The first use of a set of LoRAs takes a probe, which empties `sequence`.
    std::shared_ptr<Scope> find_or_add(const RequestOptions &request, SeqId sequence);

  private:
    StateFormat format_for(const Identity &identity, SeqId sequence) const;
    std::shared_ptr<const PrefixCache> make_draft_cache(const RequestOptions &request, const Identity &target) const;

    const std::shared_ptr<CacheResources> resources_;
    const HostContext &target_;
    const HostContext *draft_model_ = nullptr;
    FileDigests &files_;
    const Identity attached_identity_;
    std::list<std::shared_ptr<Scope>> scopes_; // the last used first
};

} // namespace kvseq
