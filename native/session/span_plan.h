// Chooses the spans that a request with `reuse-edits` takes from the store, without blocking the host.
#pragma once

#include "cache/spans.h"
#include "session/services.h"

#include <deque>

namespace kvseq {

struct SpanPlan {
    std::deque<Span> spans; // in the prompt's order
    // Whether the prompt had better be evaluated exactly, from where its approximate KV starts. It then has no spans.
    bool is_due_for_refresh = false;
};

class SpanPlanner {
  public:
    // Whether there could be a plan for a sequence that holds the first `n_held` of the prompt's tokens.
    static bool has_room(const Prompt &prompt, size_t n_held);

    // `is_exact` says whether all that the sequence holds is exact.
    SpanPlanner(SessionServices &services, SpanSources sources, const Prompt &prompt, size_t n_held, bool is_exact);

    // Returns nothing if the deadline came first, and it must be called again.
    std::optional<SpanPlan> step(const Deadline &deadline);

  private:
    SessionServices &services_;
    const SpanSources sources_;
    const Tokens prompt_;
    const size_t n_held_;
    const bool is_exact_;
    const double timeout_;
    const Deadline save_timeout_;
    std::optional<TimedRead<SpanPlan>> read_;
};

} // namespace kvseq
