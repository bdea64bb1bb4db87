// Automatic calibration: fits a profile on the KV in the raw tier, with no prefill and no libllama. The steps are:
//
//     sample.h       Documents are put together from the stored prompts.
//     transformer.h  kvseq's own forward pass is checked against their KV. It then stands in for llama.cpp.
//     ../common/     The profile is fitted, and its steps are chosen on held-out text, as `kvseq calibrate` does.
#pragma once

#include "cache/stored_models.h"

namespace kvseq::calibrate {

// A Calibrator. It acts if the model has no profile, or has an automatic one under which new text takes far more bits
// than the text of its check did. After KVSEQ_ERR_CANCELLED or a crash, the next call resumes the work. Throws
// KVSEQ_ERR_BUSY if another process is calibrating, or compresses the chunks meanwhile.
void calibrate_if_due(CacheResources &resources, const CalibrationRequest &request, Pool &pool, Progress &progress);

} // namespace kvseq::calibrate
