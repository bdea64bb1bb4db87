#pragma once

#include "base/json.h"
#include "calibrate/progress.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Bits, fidelity and restore time for each level on the settings' texts, beside llama.cpp's quantized caches.
Json measure(const Settings &settings, Progress progress);

} // namespace kvseq::calibrate
