// The derivative of ggml's attention node.
#pragma once

#include "calibrate/gradient/tape.h"
#include "calibrate/gradient/tensors.h"

namespace kvseq::calibrate {

// Adds to the gradients of the queries, keys and values of a GGML_OP_FLASH_ATTN_EXT node, given that of its output.
void differentiate_attention(const Tape &tape, const ggml_tensor *node, const Matrix &output_gradient,
                             Gradients &gradients, Pool &pool);

} // namespace kvseq::calibrate
