// The probe: a few fixed tokens that an engine evaluates, to learn the format of its state. That costs about one
// generated token, so it is done whenever a cache opens.
#pragma once

#include "engine/state_format.h"

namespace kvseq {

constexpr int32_t kProbeTokens = 6;

Tokens probe_tokens(size_t vocabulary_size);

// These two take the state of the probe's tokens, and leave the format's `seconds_per_token` to the caller.
// `window` has no `kv` unless the trailer starts with a sliding window.
StateFormat format_of_known_layout(const state::Parsed &whole, const state::Parsed &window);
// The whole state is the checkpoint, and fits only a context that lays it out in the same way.
StateFormat format_of_opaque_state(View state, const state::Parsed &parsed);

// The fingerprint's "logits", from those of the probe's last token.
std::vector<float> sample_logits(const float *logits, size_t n_logits);

} // namespace kvseq
