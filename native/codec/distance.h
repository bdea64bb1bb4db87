// Measures how far two KV caches are apart, in the terms in which the codec keeps its own error small.
#pragma once

#include "codec/codec.h"

namespace kvseq::codec {

// Returns the squared error of `other` against `exact` over positions [first, last), as a multiple of the error that
// coding `exact` would add there. It is the mean of that ratio over all stages. `encode_params` must be lossy.
double relative_error(const state::Kv &exact, const state::Kv &other, size_t first, size_t last,
                      const EncodeParams &encode_params, Pool &pool);

} // namespace kvseq::codec
