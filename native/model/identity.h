// All that KV depends on besides its tokens: the weights, adapters, RoPE settings, cache types and namespace. Entries
// are shared only under one identity.
#pragma once

#include "base/json.h"
#include "model/facts.h"
#include "model/model_files.h"
#include "options/settings.h"

namespace kvseq {

// The most tokens for each sequence that a context can have and still get LongRoPE's short factors.
// UINT32_MAX for a model without LongRoPE.
uint32_t max_short_rope_context(const ModelOptions &model, const ModelFacts &facts);

struct Identity {
    Digest weights;
    // Named parts, so that a miss can be explained. Whatever is at its default is left out.
    Json parts;
    // The same parts as the first release spelled them, where that differs. Its entries and profiles are under these.
    std::vector<Json> aliases;

    // Throws KVSEQ_ERR_MODEL if a file cannot be read, and KVSEQ_ERR_ARGUMENT if attention is not causal.
    Identity(const ModelOptions &model, const CacheOptions &cache, const ModelFacts &facts, FileDigests &files);
    // For a model that kvseq loads itself.
    static Identity of(const Settings &settings, const ModelFacts &facts);

    // The aliases, and then the parts.
    std::vector<Json> spellings() const;
    // For a drafter that reads the hidden states of `target`, so that its KV depends on the target too.
    void depend_on(const Identity &target);

    // The identity of KV that was computed on approximate KV of this one.
    Identity approximate() const;

    static Digest name_of(const Json &parts);
    // Names the profile that was checked for this identity. All namespaces share one. With the digest of a draft
    // model's weights, it names the profile that also predicts from that model.
    Digest profile_key(const Digest &draft_weights = {}) const;
    // profile_key() of the identity that has those parts.
    static Digest profile_key_of(Json parts, const Digest &draft_weights = {});
    // profile_key() of each spelling.
    std::vector<Digest> profile_keys(const Digest &draft_weights = {}) const;
};

} // namespace kvseq
