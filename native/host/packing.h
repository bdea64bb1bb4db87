// Compressing a state for a model: the checks and choices around the codec.
#pragma once

#include "host/json.h"
#include "host/settings.h"

namespace kvseq::host {

Bytes compress(const Settings &settings, View state);
Buffer<uint8_t> decompress(const Settings &settings, View packed);
Json inspect(View packed);

} // namespace kvseq::host
