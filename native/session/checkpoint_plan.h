// Where to take checkpoints while a prompt is prefilled.
#pragma once

#include "session/lookup.h"

#include <set>

namespace kvseq {

// A checkpoint is valid at one position only, so they go where later prompts are likely to leave this one. None goes
// before `n_held`, which the sequence has passed. The prompt must not be empty.
std::set<size_t> plan_checkpoints(const Prompt &prompt, size_t n_held, const Lookup::Result &found,
                                  const ContextSizes &sizes, const SessionServices &services);

} // namespace kvseq
