// All that KV depends on besides its tokens. Entries are shared only under one identity.
#pragma once

#include "base/json.h"
#include "llama/binding.h"
#include "model/facts.h"

#include <map>

namespace kvseq {

// Each file's digest as it was when first asked for: a host goes on using what it loaded then.
struct FileDigests {
    std::map<Path, Digest> known;
    DigestKeeper keep;

    Digest of(const store::Store &store, const Path &path, const char *what);
};

// The most tokens for each sequence that a context can have and still get LongRoPE's short factors.
// UINT32_MAX for a model without LongRoPE.
uint32_t longest_short_context(const Settings &settings, const ModelFacts &facts);

struct Identity {
    Digest weights;
    // Named parts, so that a miss can be explained. Whatever is at its default is left out.
    Json parts;
    // Other spellings of the same parts, under which earlier versions stored their entries and profiles.
    std::vector<Json> aliases;

    // The adapters come from `settings`, and the rest from `params`, whose `n_ctx` is that of one sequence.
    Identity(const Settings &settings, const ModelFacts &facts, const llama_context_params &params, FileDigests &files);
    // For a context made from the settings alone.
    static Identity of(const Settings &settings, const ModelFacts &facts, FileDigests files = {});
    // For the context that `kvseq warm` makes for a prompt.
    static Identity for_prompt(Settings settings, const ModelFacts &facts, size_t n_tokens);

    // The aliases, and then the parts.
    std::vector<Json> spellings() const;
    // For a drafter that reads the hidden states of `target`.
    void follow(const Identity &target);

    static Digest name_of(const Json &parts);
    // Names the profile that was checked for it, or the one that also reads a draft. Namespaces share one.
    Digest profile_key(const Digest &draft = {}) const;
    // The same for every spelling.
    std::vector<Digest> profile_keys(const Digest &draft = {}) const;
};

} // namespace kvseq
