// What each fuzz target defines. Targets recompute checksums, so that mutations reach the decoders behind them.
#pragma once

#include "fixtures/native/synthetic.h"

namespace kvseq::test {

// Gives valid inputs for the fuzzer to start from.
std::vector<Bytes> seeds();

// Runs the code under test on one input. It may throw KVSEQ_ERR_FORMAT, or run out of memory for a state that is within
// the format's limits. Anything else is a finding.
void consume(View input);

} // namespace kvseq::test
