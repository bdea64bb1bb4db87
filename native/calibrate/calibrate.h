#pragma once

#include "calibrate/progress.h"
#include "base/json.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Installs a profile for the settings' model, and reports what it measured.
Json calibrate(const host::Settings &settings, Progress progress);

} // namespace kvseq::calibrate
