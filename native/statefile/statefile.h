// llama.cpp's saved states <-> .kvsq files: the checks and choices around codec/container.h. This needs libllama only
// for what forward_pass.h does, and to run on a GPU.
#pragma once

#include "base/json.h"
#include "base/pages.h"
#include "options/settings.h"

namespace kvseq {

// kvseq.h describes these. Lossless coding passes `release` the parts of the input that it is done with.
// If `allocate` is called, it is once, and for the result.
Bytes compress(const Settings &settings, View state, const ReleaseInput &release = {});
Buffer<uint8_t> decompress(const Settings &settings, View packed, const ReleaseInput &release = {},
                           const Allocator &allocate = {});
Json inspect(View packed);

} // namespace kvseq
