// What two ideas would save, which the codec has no way to run. Each is learned from the integers that it codes for
// some documents, and tried on those of others.
#pragma once

#include "calibrate/common/document.h"
#include "codec/codec.h"

namespace kvseq::bench {

struct Savings {
    double by_contexts = 0; // in bits for each value
    double by_network = 0;
};

Savings estimate_savings(const codec::EncodeParams &params, const std::vector<calibrate::Document> &fitted,
                         const std::vector<calibrate::Document> &tested, Pool &pool);

} // namespace kvseq::bench
