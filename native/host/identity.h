// All that KV depends on besides its tokens. Entries are shared only under one identity.
#pragma once

#include "host/json.h"
#include "host/llama_api.h"
#include "host/model.h"

namespace kvseq::host {

struct Identity {
    Digest weights;
    // Named parts, so that a miss can be explained. Whatever is at its default is left out.
    Json parts;

    // The adapters come from `settings`, and the rest from `params`.
    Identity(const Settings &settings, const ModelFacts &facts, const llama_context_params &params);
    // For a context made from the settings alone.
    Identity(const Settings &settings, const ModelFacts &facts);

    // Names the profile that was checked for it. Namespaces share one.
    Digest profile_key() const;
};

} // namespace kvseq::host
