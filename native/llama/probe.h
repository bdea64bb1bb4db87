// Runs engine/probe.h on a context of the pinned llama.cpp.
#pragma once

#include "engine/engine.h"
#include "llama/context.h"
#include "model/facts.h"

namespace kvseq {

struct ProbeResult {
    StateFormat format;
    bool has_ranged_access = false; // llama.cpp has the patches, and they work for this model's attention
};

// Empties the sequence. `reads_target` is as in kvseq_attach_draft(). Throws KVSEQ_ERR_MODEL or KVSEQ_ERR_LLAMA.
ProbeResult probe_context(llama_context *context, const ModelFacts &facts, SeqId sequence = 0,
                          bool reads_target = false);

} // namespace kvseq
