// All that KV depends on besides its tokens. Entries are shared only under one identity.
#pragma once

#include "host/json.h"
#include "host/llama_api.h"
#include "host/model.h"

#include <map>

namespace kvseq::host {

// Each file's digest as it was when first asked for: a host goes on using what it loaded then.
using FileDigests = std::map<Path, Digest>;

struct Identity {
    Digest weights;
    // Named parts, so that a miss can be explained. Whatever is at its default is left out.
    Json parts;

    // The adapters come from `settings`, and the rest from `params`.
    Identity(const Settings &settings, const ModelFacts &facts, const llama_context_params &params, FileDigests &files);
    // For a context made from the settings alone.
    static Identity of(const Settings &settings, const ModelFacts &facts, FileDigests files = {});

    static Digest name_of(const Json &parts);
    // Names the profile that was checked for it, or the one that also reads a draft. Namespaces share one.
    Digest profile_key(const Digest &draft = {}) const;
};

} // namespace kvseq::host
