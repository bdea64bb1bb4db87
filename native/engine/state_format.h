// What a host's state looks like. An engine finds this out by evaluating a few fixed tokens: the probe.
#pragma once

#include "base/json.h"
#include "state/state.h"

namespace kvseq {

// A checkpoint is all of a sequence's state that cannot be cut by position, so it is valid at one position only.
enum class CheckpointKind : uint8_t {
    none,    // a plain transformer: the attention cache is all there is
    partial, // a sliding window or recurrent state, which follows an attention cache that keeps every position
    whole,   // the whole state: a recurrent model's, or one whose layout kvseq does not know
};

struct StateFormat {
    // The attention cache that keeps every position, if the state starts with one that kvseq can read.
    std::optional<state::Layout> attention;
    CheckpointKind checkpoint_kind = CheckpointKind::whole;
    // The sliding window, if a partial checkpoint starts with one.
    std::optional<state::Layout> window;
    // False for a drafter that reads the target's own cache.
    bool has_own_state = true;

    // False if the cache may have a Hadamard rotation that its shape does not show. No profile fits it then.
    bool is_basis_known = true;

    // It is stored with the entries, and shows whether this build, back end and model still compute what they hold.
    // That catches what no version number would. It has the state's "shape", samples of the f16 attention "cache", the
    // "signs" of samples of each other part of the state, and samples of the "logits" if the engine is the pinned one.
    Json fingerprint;
    // How long the probe took. A prefill takes less for each token, since its batches are larger.
    double seconds_per_token = 0;

    bool needs_checkpoints() const { return checkpoint_kind != CheckpointKind::none; }
};

// Rounding differs between builds, thread counts and back ends, so this allows for that much.
bool fingerprints_match(const Json &own, const Json &other);

} // namespace kvseq
