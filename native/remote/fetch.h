// Copies what the shared store has of a prompt into the local one, from which it is then restored as usual.
#pragma once

#include "cache/prefix_cache.h"
#include "engine/prompt.h"

namespace kvseq {

// Whether to call fetch_for_request(), for a prompt of which `n_known` tokens need no fetching.
bool is_worth_fetching(const CacheResources &resources, const Prompt &prompt, size_t n_known);
// A failure is a warning, after which the shared store is left alone for a while.
void fetch_for_request(const PrefixCache &cache, const Prompt &prompt, size_t n_known);
// The seconds that fetch_for_request() gives the shared store.
double request_fetch_timeout(const StoreOptions &options);

// `kvseq cache pull`, which loads no weights and so cannot probe. It fetches the records under the fingerprint that
// they were published with, and a cache that finds them checks that. Returns a report.
Json pull(CacheResources &resources, const Identity &identity, const ModelFacts &facts, const Path &model_path,
          const Prompt &prompt);

} // namespace kvseq
