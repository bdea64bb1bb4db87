// The encoder's entry point for the lossy methods.
//
// Nothing in this folder is frozen. It may write other bytes, as long as the decoder in the folder above reads them.
#pragma once

#include "codec/common/encode_job.h"

namespace kvseq::codec::lossy {

// The chunks have the method of the job's profile, or without one Method::uncalibrated.
// The job must have at least one position, and EncodeParams::is_lossy() must hold.
LossyResult encode(const EncodeJob &job);

} // namespace kvseq::codec::lossy
