// A few tokens, evaluated whenever a cache opens. They show the layout of the context's state, and
// whether this build, back end and model still compute what an earlier one stored. Probing every time
// costs about one generated token, and also catches what no version number would.
#pragma once

#include "host/context.h"
#include "host/json.h"
#include "state/state.h"

namespace kvseq::host {

struct Probe {
    // Set if the state is one attention cache that can be cut at any token.
    std::optional<state::Layout> layout;
    Json fingerprint;

    // Empties the context's memory.
    explicit Probe(llama_context *context);

    // Rounding differs between builds, thread counts and back ends, so this allows for that much.
    bool resembles(const Json &other) const;
};

} // namespace kvseq::host
