#pragma once

#include "base/json.h"
#include "calibrate/progress.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Installs a profile for the settings' model, and reports what it measured.
Json calibrate(const Settings &settings, Progress progress);

} // namespace kvseq::calibrate
