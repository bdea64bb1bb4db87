// The derivative of attention.
//
// With weights P = softmax(scale * Q K^T + mask), the output is P V. If G is the output's gradient, then
//
//     dV = P^T G,    dS = scale * P * (G V^T - each row's mean of that under P),    dQ = dS K,    dK = dS^T Q.
#pragma once

#include "calibrate/gradient/tape.h"
#include "calibrate/gradient/tensors.h"

namespace kvseq::calibrate {

// Adds to the gradients of the queries, keys and values of a GGML_OP_FLASH_ATTN_EXT node, given that of its output.
void differentiate_attention(const Tape &tape, const ggml_tensor *node, const Matrix &output_gradient,
                             Gradients &gradients, Pool &pool);

} // namespace kvseq::calibrate
