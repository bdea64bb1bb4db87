// A host's context as a session sees it: access to its state, and all that its KV depends on but the request.
#pragma once

#include "engine/engine.h"
#include "model/facts.h"
#include "options/settings.h"

namespace kvseq {

struct HostContext {
    std::shared_ptr<Engine> engine;
    std::shared_ptr<Evaluator> evaluator;
    ModelOptions model; // with the context's own ContextOptions
    CacheOptions cache;
    ModelFacts facts;
    bool reads_target = false; // as in kvseq_attach_draft()
};

// What a request may choose for itself, in place of what the cache was attached with.
struct RequestOptions {
    std::string name_space;
    std::vector<Adapter> loras;
    bool reuse_edits = false;

    RequestOptions(const ModelOptions &model, const CacheOptions &cache)
        : name_space(cache.name_space), loras(model.loras), reuse_edits(cache.reuse_edits) {}
};

} // namespace kvseq
