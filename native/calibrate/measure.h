// `kvseq measure`: what each level costs and loses, on the user's own model and texts.
#pragma once

#include "base/json.h"
#include "base/progress.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Returns a report of each level's size, fidelity and restore time, beside those of llama.cpp's quantized caches.
// Throws KVSEQ_ERR_ARGUMENT if the settings have no text, or one that is too short.
Json measure(const Settings &settings, Progress progress);

} // namespace kvseq::calibrate
