// Puts a stored prompt into the shared store, with nothing of any other prompt.
#pragma once

#include "base/json.h"
#include "options/settings.h"

namespace kvseq {

// The payload of a chunk's first `count` tokens, as store::Shorten.
Bytes shorten_chunk(const store::Record &record, uint32_t count);

// Returns a report. Objects go before the manifests that name them, so a reader never finds half a prompt.
Json publish(const Settings &settings, const store::Match &match);

} // namespace kvseq
