// `kvseq cache compact`: does now all that an idle host would do in time.
#pragma once

#include "cache/stored_models.h"

namespace kvseq {

// Calibrates each model that is due, compresses the whole raw tier, and returns a report. The settings' model, if they
// name one, stands in for a stored model's file that has moved.
Json compact_store(const Settings &settings, const Calibrator &calibrate, Progress progress);

} // namespace kvseq
