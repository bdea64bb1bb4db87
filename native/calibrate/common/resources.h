// Checks, before a calibration starts, that the machine has room for it.
#pragma once

#include "base/files.h"

namespace kvseq::calibrate {

uint64_t available_memory();

// Throws KVSEQ_ERR_MEMORY unless that much memory is free.
void require_free_memory(uint64_t bytes);

// Throws KVSEQ_ERR_IO unless that much is free on the workspace's disk.
void require_free_disk(uint64_t bytes, const Path &workspace_folder);

} // namespace kvseq::calibrate
