// Reverse-mode differentiation of a llama.cpp graph, from its logits back to its attention cache.
//
// llama.cpp computes no gradients, but its graphs are built of few operations, and this knows their derivatives. So it
// needs no list of architectures. The gradient stops at any other operation, such as a state-space scan or the choice
// of experts, and goes on along the residual stream beside it.
#pragma once

#include "calibrate/common/weights.h"
#include "calibrate/gradient/tape.h"

#include <functional>

namespace kvseq::calibrate {

// Takes one layer's K or V tensor, and its gradient, which has a row for each cell.
using CacheGradientSink = std::function<void(const ggml_tensor *cache, const Matrix &gradient)>;

// Propagates a gradient of the logits, which has a row for each token, back through the recorded pass. `sink` gets each
// tensor of the cache that the logits depend on, the last layer's first.
void backward(const Tape &tape, const ModelWeights &weights, const Matrix &logit_gradient, Pool &pool,
              const CacheGradientSink &sink);

} // namespace kvseq::calibrate
