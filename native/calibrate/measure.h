#pragma once

#include "calibrate/progress.h"
#include "base/json.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Bits, fidelity and restore time for each level on the settings' texts, beside llama.cpp's quantized caches.
Json measure(const host::Settings &settings, Progress progress);

} // namespace kvseq::calibrate
