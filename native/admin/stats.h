// `kvseq cache stats`.
#pragma once

#include "base/json.h"
#include "options/store_options.h"
#include "store/inventory.h"

namespace kvseq {

Json report_stats(const StoreOptions &options);

// Its "models": what each takes in each tier, and where its calibration stands.
Json report_models(const StoreOptions &options, const store::Inventory &inventory);

} // namespace kvseq
