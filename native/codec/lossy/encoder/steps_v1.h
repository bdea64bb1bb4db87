// How the step varies along a sequence with a profile of version 1. Such a profile cannot tell one token's importance
// from another's, and its levels were measured with these rules, so they stay as they are.
#pragma once

#include "codec/common/chunk.h"
#include "codec/common/encode_params.h"

namespace kvseq::codec::lossy {

// Scales the chunk's step for its position, and sets its step scales.
void shape_steps_v1(const EncodeParams &params, ChunkRange &chunk);

} // namespace kvseq::codec::lossy
