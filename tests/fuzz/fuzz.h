// What each target defines. Targets recompute checksums, so that mutations reach the decoders behind them.
#pragma once

#include "fixtures/native/synthetic.h"

namespace kvseq::test {

// Sound inputs to start from.
std::vector<Bytes> seeds();
// May throw KVSEQ_ERR_FORMAT, or run out of memory for a state that is within the format's limits.
void consume(View input);

} // namespace kvseq::test
