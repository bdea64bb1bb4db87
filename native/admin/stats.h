// `kvseq cache stats`.
#pragma once

#include "base/json.h"
#include "options/store_options.h"

namespace kvseq {

Json report_stats(const StoreOptions &options);

// Its "models": where the calibration of each stands.
Json report_models(const StoreOptions &options);

} // namespace kvseq
