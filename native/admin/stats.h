// `kvseq cache stats`.
#pragma once

#include "base/json.h"
#include "options/store_options.h"

namespace kvseq {

Json report_stats(const StoreOptions &options);

} // namespace kvseq
