// Copies what the shared store has of a prompt into the local one, from which it is then restored as usual.
#pragma once

#include "cache/prefix_cache.h"

namespace kvseq {

// For a cache that has `n_stored` of the tokens. A failure is a warning, and rests the shared store for a while.
void fetch_for(const PrefixCache &cache, const Tokens &prompt, size_t n_stored);
// The time that it gives the shared store.
double fetch_seconds(const Settings &settings);
// Whether that is worth a call.
bool may_fetch(const CacheResources &resources, const Tokens &prompt, size_t n_stored);

// `kvseq cache pull`, which loads no weights. Returns a report.
Json pull(Settings settings, const std::string &prompt);

} // namespace kvseq
