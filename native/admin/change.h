// Says what kind of change lies between a prompt and the stored ones, if more of it is stored beyond the fork.
#pragma once

#include "admin/nearby_prompts.h"
#include "admin/prompt_search.h"

namespace kvseq {

// Returns the report's "change", which docs/cli.md describes. Returns nothing if the prompt does not meet any of the
// `stored` ones again, as when it simply asks another question.
std::optional<Json> describe_change(const IdentifiedPrompt &named, const std::vector<NearbyPrompt> &stored,
                                    bool can_reuse_edits);

} // namespace kvseq
