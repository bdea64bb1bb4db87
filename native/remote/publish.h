// Puts a stored prompt into the shared store, with nothing of any other prompt.
#pragma once

#include "base/json.h"
#include "base/level.h"
#include "options/store_options.h"

namespace kvseq {

// Publishes a path of the local store, with those of its checkpoints that are no worse than `worst`, and returns a
// report. Raw chunks are compressed first. Objects go before the manifests that name them, so a reader never finds half
// a prompt.
Json publish(const StoreOptions &options, const store::Match &path, Level worst);

} // namespace kvseq
