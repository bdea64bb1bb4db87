// `kvseq cache verify`.
#pragma once

#include "base/json.h"
#include "options/store_options.h"

namespace kvseq {

// Reads and checks every profile and record. It removes what is damaged, and leaves alone what it cannot read.
Json verify_store(const StoreOptions &options);

} // namespace kvseq
