#pragma once

#include "base/files.h"

namespace kvseq::calibrate {

// Throws KVSEQ_ERR_MEMORY or KVSEQ_ERR_IO unless this much is free, in memory and in `folder`.
void require_free(uint64_t memory, uint64_t disk, const Path &folder);

} // namespace kvseq::calibrate
