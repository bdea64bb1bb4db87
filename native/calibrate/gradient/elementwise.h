// The derivatives of the operations that work within a row: norms, activations and RoPE.
//
// Each function takes the gradient of a node's output, and returns that of its input.
#pragma once

#include "calibrate/algebra/matrix.h"

#include <ggml.h>

namespace kvseq::calibrate {

// For GGML_OP_RMS_NORM and GGML_OP_NORM.
Matrix norm_gradient(const ggml_tensor *node, const Matrix &input, Matrix gradient);

// For GGML_OP_UNARY and GGML_OP_SQR.
Matrix activation_gradient(const ggml_tensor *node, const Matrix &input, Matrix gradient);

// For GGML_OP_GLU, whose output is activation(gate) * up.
struct GluGradients {
    Matrix gate;
    Matrix up;
};
GluGradients glu_gradients(const ggml_tensor *node, const Matrix &gate, const Matrix &up, const Matrix &gradient);

// For GGML_OP_ROPE.
Matrix rope_gradient(const ggml_tensor *node, const Matrix &input, const Matrix &output, Matrix gradient);

} // namespace kvseq::calibrate
