// Arithmetic on one position's logits, or on its attention scores.
#pragma once

#include <cmath>
#include <cstddef>

namespace kvseq::calibrate {

// Writes exp((logit - the largest logit) / temperature) for each token, and returns the sum. A token's probability is
// its weight over that sum.
double softmax_weights(const float *logits, size_t count, float temperature, float *weights);

void softmax(const float *logits, size_t count, float *probabilities);

// Turns scores into probabilities, in place. None comes out so small that a product of a few would be denormal, and
// slow. `other_score` is that of one more outcome, which is left out of the result.
void clamped_softmax(float *scores, size_t count, float other_score = -INFINITY);

// Returns the sum of -p log q in nats, where p are the `probabilities` and q is the softmax of `logits`.
double cross_entropy(const float *probabilities, const float *logits, size_t count);

// Returns the index of the first of the largest values.
size_t argmax(const float *values, size_t count);

} // namespace kvseq::calibrate
