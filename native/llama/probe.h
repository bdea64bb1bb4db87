// A few tokens, evaluated whenever a cache opens. They show the layout of the context's state, and
// whether this build, back end and model still compute what an earlier one stored. Probing every time
// costs about one generated token, and also catches what no version number would.
#pragma once

#include "base/json.h"
#include "llama/context.h"
#include "model/facts.h"
#include "state/state.h"

namespace kvseq {

// What a checkpoint holds: all of a sequence that cannot be cut by position.
enum class CheckpointKind : uint8_t { none, partial, whole };

struct StateFormat {
    // The attention cache that keeps every position, if the state starts with one that kvseq can read.
    std::optional<state::Layout> layout;
    CheckpointKind rest = CheckpointKind::whole;
    std::optional<state::Layout> window; // the sliding window that a partial rest starts with
    bool is_ranged = false;              // llama.cpp can copy and append ranges of `layout`
    bool is_empty = false;               // the context keeps nothing of its own
    Json fingerprint;
    double seconds_per_token = 0; // more than a prefill takes, which has larger batches

    // Another machine's, of which only this much is known.
    StateFormat(Json theirs, CheckpointKind kept) : rest(kept), fingerprint(std::move(theirs)) {}
    // Empties the sequence. `reads_target` is as in kvseq_attach_draft().
    StateFormat(llama_context *context, const ModelFacts &facts, int32_t sequence = 0, bool reads_target = false);
    // Rounding differs between builds, thread counts and back ends, so this allows for that much.
    bool resembles(const Json &other) const;
};

} // namespace kvseq
