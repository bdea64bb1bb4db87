#include "calibrate/gradient/elementwise.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

namespace kvseq::calibrate {
namespace {

struct ValueAndSlope {
    float value;
    float slope;
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// x * sigmoid(steepness * x) is SiLU at a steepness of 1, and close enough to every form of GELU at the next.
constexpr float kGeluSteepness = 1.702F;

ValueAndSlope swish(float x, float steepness) {
    const float gate = sigmoid(steepness * x);
    return {x * gate, gate + steepness * x * gate * (1 - gate)};
}

ValueAndSlope relu(float x) { return x > 0 ? ValueAndSlope{x, 1} : ValueAndSlope{0, 0}; }

// The slope of an activation that is not listed counts as 0.
float unary_slope(ggml_unary_op op, float x) {
    switch (op) {
    case GGML_UNARY_OP_SILU:
        return swish(x, 1).slope;
    case GGML_UNARY_OP_GELU:
    case GGML_UNARY_OP_GELU_QUICK:
    case GGML_UNARY_OP_GELU_ERF:
        return swish(x, kGeluSteepness).slope;
    case GGML_UNARY_OP_RELU:
        return relu(x).slope;
    case GGML_UNARY_OP_SIGMOID:
        return sigmoid(x) * sigmoid(-x);
    case GGML_UNARY_OP_TANH:
        return 1 - std::tanh(x) * std::tanh(x);
    case GGML_UNARY_OP_NEG:
        return -1;
    default:
        return 0;
    }
}

// This leaves out the clamps of the two variants that have them, which few values reach.
ValueAndSlope glu_activation(ggml_glu_op op, float x) {
    switch (op) {
    case GGML_GLU_OP_REGLU:
        return relu(x);
    case GGML_GLU_OP_SWIGLU:
    case GGML_GLU_OP_SWIGLU_CLAMP:
        return swish(x, 1);
    default:
        return swish(x, kGeluSteepness);
    }
}

void subtract_mean(float *values, size_t count) {
    const float mean = std::accumulate(values, values + count, 0.0F) / static_cast<float>(count);
    for (size_t i = 0; i < count; ++i) {
        values[i] -= mean;
    }
}

// Where ggml keeps RoPE's parameters in a node.
constexpr size_t kRopeChannels = 1;
constexpr size_t kRopeMode = 2;
constexpr size_t kRopeFirstChannel = 15;

} // namespace

Matrix norm_gradient(const ggml_tensor *node, const Matrix &input, Matrix gradient) {
    const auto epsilon = load<float>(node->op_params);
    const size_t width = input.n_columns;
    std::vector<float> x(width);
    for (size_t row = 0; row < input.n_rows; ++row) {
        float *g = gradient[row];
        std::copy_n(input[row], width, x.begin());
        if (node->op == GGML_OP_NORM) {
            subtract_mean(x.data(), width);
            subtract_mean(g, width);
        }
        // The output is x / rms, which a change along x itself does not move.
        const float squared_rms = dot(x.data(), x.data(), width) / static_cast<float>(width) + epsilon;
        const float along_x = dot(g, x.data(), width) / (static_cast<float>(width) * squared_rms);
        const float inverse_rms = 1 / std::sqrt(squared_rms);
        for (size_t c = 0; c < width; ++c) {
            g[c] = (g[c] - along_x * x[c]) * inverse_rms;
        }
    }
    return gradient;
}

Matrix activation_gradient(const ggml_tensor *node, const Matrix &input, Matrix gradient) {
    const auto op = static_cast<ggml_unary_op>(node->op_params[0]);
    for (size_t i = 0; i < gradient.values.size(); ++i) {
        const float x = input.values[i];
        gradient.values[i] *= node->op == GGML_OP_SQR ? 2 * x : unary_slope(op, x);
    }
    return gradient;
}

GluGradients glu_gradients(const ggml_tensor *node, const Matrix &gate, const Matrix &up, const Matrix &gradient) {
    const auto op = static_cast<ggml_glu_op>(node->op_params[0]);
    const float up_offset = op == GGML_GLU_OP_SWIGLU_OAI ? 1 : 0;
    GluGradients result{gradient, gradient};
    for (size_t i = 0; i < gradient.values.size(); ++i) {
        const ValueAndSlope activation = glu_activation(op, gate.values[i]);
        result.gate.values[i] *= activation.slope * (up.values[i] + up_offset);
        result.up.values[i] *= activation.value;
    }
    return result;
}

// Taken as a complex number, each pair of channels is multiplied by a factor that all heads of a token share. So the
// factor can be read off the output, whatever scaling or sections of positions the model uses.
Matrix rope_gradient(const ggml_tensor *node, const Matrix &input, const Matrix &output, Matrix gradient) {
    using Complex = std::complex<float>;
    constexpr float kMinEnergy = 1e-20F; // for a pair that is zero in every head
    const size_t n_pairs = node->op_params[kRopeChannels] / 2;
    const bool is_adjacent = node->op_params[kRopeMode] == GGML_ROPE_TYPE_NORMAL;
    const size_t n_heads = node->ne[1];

    for (size_t first_row = 0; first_row < input.n_rows; first_row += n_heads) {
        for (size_t pair = 0; pair < n_pairs; ++pair) {
            const size_t real = node->op_params[kRopeFirstChannel] + (is_adjacent ? 2 * pair : pair);
            const size_t imaginary = real + (is_adjacent ? 1 : n_pairs);
            const auto pair_in = [&](const float *row) { return Complex(row[real], row[imaginary]); };

            Complex correlation = 0;
            float energy = kMinEnergy;
            for (size_t row = first_row; row < first_row + n_heads; ++row) {
                correlation += pair_in(input[row]) * std::conj(pair_in(output[row]));
                energy += std::norm(pair_in(input[row]));
            }
            for (size_t row = first_row; row < first_row + n_heads; ++row) {
                const Complex turned_back = pair_in(gradient[row]) * correlation / energy;
                gradient[row][real] = turned_back.real();
                gradient[row][imaginary] = turned_back.imag();
            }
        }
    }
    return gradient;
}

} // namespace kvseq::calibrate
