// `kvseq cache why`.
#pragma once

#include "admin/prompt_search.h"

namespace kvseq {

// Reports why the prompt would hit or miss in a cache at `level`, and where it leaves the nearest stored prompt.
Json explain_lookup(const store::Store &store, const IdentifiedPrompt &as_given, Level level);

} // namespace kvseq
