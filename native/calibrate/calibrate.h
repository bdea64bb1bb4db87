// `kvseq calibrate`: makes the profile with which the lossy codec codes a model's KV. The steps are:
//
//     corpus.h              The model writes sample documents, and prefills them.
//     common/sensitivity.h  Its gradients show how much an error in each head costs.
//     common/fit.h          The codec's transforms and predictors are fitted to most of the documents.
//     common/steps.h        Each level's quantizer step is chosen on the others.
#pragma once

#include "base/json.h"
#include "base/progress.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Installs a profile for the settings' model, and returns a report of what was measured. With a draft model, it also
// installs one that predicts from the draft model's KV. After KVSEQ_ERR_CANCELLED, the same call resumes the work.
Json calibrate(const Settings &settings, Progress progress);

} // namespace kvseq::calibrate
