// How far two states are apart, in the measure that the codec keeps small.
#pragma once

#include "codec/codec.h"

namespace kvseq::codec {

// The squared error of `other` over positions [first, last), as a multiple of what coding `exact` with
// this lossy recipe would add there.
double relative_error(const state::Kv &exact, const state::Kv &other, size_t first, size_t last,
                      const EncodeParams &encode_params, Pool &pool);

} // namespace kvseq::codec
