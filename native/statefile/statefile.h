// Compressing a state for a model: the checks and choices around the codec.
#pragma once

#include "base/json.h"
#include "base/pages.h"
#include "options/settings.h"

namespace kvseq {

// Lossless coding passes `release` the parts of the input that it is done with.
Bytes compress(const Settings &settings, View state, const ReleaseInput &release = {});
Buffer<uint8_t> decompress(const Settings &settings, View packed, const ReleaseInput &release = {});
Json inspect(View packed);

} // namespace kvseq
