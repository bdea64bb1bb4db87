#include "calibrate/gradient/backward.h"

#include "calibrate/gradient/attention.h"
#include "calibrate/gradient/elementwise.h"
#include "calibrate/gradient/tensors.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

// ggml repeats the smaller operand of a sum or a product. This gives the row of it that one of the result's rows meets.
size_t repeated_row(const ggml_tensor *result, const ggml_tensor *operand, size_t row) {
    const size_t i1 = row % result->ne[1];
    const size_t i2 = row / result->ne[1] % result->ne[2];
    const size_t i3 = row / result->ne[1] / result->ne[2];
    return (i3 % operand->ne[3] * operand->ne[2] + i2 % operand->ne[2]) * operand->ne[1] + i1 % operand->ne[1];
}

// Calls visit(result's element, operand's element) for each element of the result.
template <class Operand, class Visit>
void pair_elements(const ggml_tensor *result, Matrix &of_result, const ggml_tensor *operand, Operand &of_operand,
                   const Visit &visit) {
    for (size_t row = 0; row < of_result.n_rows; ++row) {
        auto *repeated = of_operand[repeated_row(result, operand, row)];
        for (size_t first = 0; first < of_result.n_columns; first += of_operand.n_columns) {
            for (size_t c = 0; c < of_operand.n_columns; ++c) {
                visit(of_result[row][first + c], repeated[c]);
            }
        }
    }
}

void add_row(const float *from, float *to, size_t count) {
    for (size_t c = 0; c < count; ++c) {
        to[c] += from[c];
    }
}

// Each method takes a node and the gradient of its output, and adds to the gradients of its inputs.
class BackwardPass {
  public:
    BackwardPass(const Tape &tape, const ModelWeights &weights, Pool &pool, const CacheGradientSink &sink)
        : tape_(tape), weights_(weights), pool_(pool), sink_(sink) {}

    void run(const Matrix &logit_gradient) {
        const std::vector<const ggml_tensor *> &nodes = tape_.nodes();
        if (nodes.empty()) {
            return;
        }
        gradients_.add(nodes.back(), logit_gradient);
        for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
            if (is_view(*node) || !gradients_.has(*node)) {
                continue;
            }
            Matrix gradient = gradients_.get(*node);
            gradients_.forget(*node);
            differentiate(*node, std::move(gradient));
        }
    }

  private:
    static bool is_view(const ggml_tensor *node) {
        return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE ||
               node->op == GGML_OP_TRANSPOSE;
    }

    const Matrix &input_values(const ggml_tensor *node, size_t index) const {
        return tape_.values(tape_.input(node, index));
    }

    void pass_on(const ggml_tensor *node, size_t index, const Matrix &gradient) {
        if (tape_.depends_on_cache(tape_.input(node, index))) {
            gradients_.add(tape_.input(node, index), gradient);
        }
    }

    void differentiate(const ggml_tensor *node, Matrix gradient) {
        switch (node->op) {
        case GGML_OP_CONT:
        case GGML_OP_CPY:
        case GGML_OP_DUP:
        case GGML_OP_CLAMP:  // Few values reach its limits.
        case GGML_OP_ADD_ID: // It adds the experts' biases.
            return pass_on(node, 0, gradient);
        case GGML_OP_SCALE:
            gradient.scale(load<float>(node->op_params));
            return pass_on(node, 0, gradient);
        case GGML_OP_ADD:
            pass_on_summed(node, 0, gradient);
            return pass_on_summed(node, 1, gradient);
        case GGML_OP_MUL:
            differentiate_factor(node, 0, gradient);
            return differentiate_factor(node, 1, gradient);
        case GGML_OP_RMS_NORM:
        case GGML_OP_NORM:
            return pass_on(node, 0, norm_gradient(node, input_values(node, 0), std::move(gradient)));
        case GGML_OP_UNARY:
        case GGML_OP_SQR:
            return pass_on(node, 0, activation_gradient(node, input_values(node, 0), std::move(gradient)));
        case GGML_OP_ROPE:
            return pass_on(node, 0,
                           rope_gradient(node, input_values(node, 0), tape_.values(node), std::move(gradient)));
        case GGML_OP_GLU:
            return differentiate_glu(node, gradient);
        case GGML_OP_CONCAT:
            return differentiate_concat(node, gradient);
        case GGML_OP_GET_ROWS:
            return differentiate_get_rows(node, gradient);
        case GGML_OP_SET_ROWS:
            return differentiate_cache_write(node, gradient);
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:
            return differentiate_product(node, gradient);
        case GGML_OP_FLASH_ATTN_EXT:
            return differentiate_attention(tape_, node, gradient, gradients_, pool_);
        default:
            return;
        }
    }

    // An operand that was repeated gets the sum over its repeats.
    void pass_on_summed(const ggml_tensor *node, size_t index, Matrix &gradient) {
        const ggml_tensor *operand = tape_.input(node, index);
        if (tape_.depends_on_cache(operand)) {
            Matrix sums = zeros_like(operand);
            pair_elements(node, gradient, operand, sums, [](float term, float &sum) { sum += term; });
            gradients_.add(operand, sums);
        }
    }

    void differentiate_factor(const ggml_tensor *node, size_t index, Matrix gradient) {
        if (tape_.depends_on_cache(tape_.input(node, index))) {
            const ggml_tensor *other = tape_.input(node, 1 - index);
            pair_elements(node, gradient, other, tape_.values(other), [](float &g, float factor) { g *= factor; });
            pass_on_summed(node, index, gradient);
        }
    }

    // The gate and the other factor are two inputs, or else the two halves of one.
    void differentiate_glu(const ggml_tensor *node, const Matrix &gradient) {
        const Matrix &first = input_values(node, 0);
        if (node->src[1]) {
            const GluGradients parts = glu_gradients(node, first, input_values(node, 1), gradient);
            pass_on(node, 0, parts.gate);
            pass_on(node, 1, parts.up);
            return;
        }
        const size_t half = gradient.n_columns;
        const bool is_swapped = node->op_params[1] != 0;
        const GluGradients parts = glu_gradients(node, first.column_range(is_swapped ? half : 0, half),
                                                 first.column_range(is_swapped ? 0 : half, half), gradient);
        pass_on(node, 0, is_swapped ? side_by_side(parts.up, parts.gate) : side_by_side(parts.gate, parts.up));
    }

    void differentiate_concat(const ggml_tensor *node, Matrix gradient) {
        // Up to the dimension that is joined, the elements of each input are consecutive.
        size_t n_first = 1;
        size_t n_second = 1;
        for (int32_t dimension = 0; dimension <= node->op_params[0]; ++dimension) {
            n_first *= node->src[0]->ne[dimension];
            n_second *= node->src[1]->ne[dimension];
        }
        gradient.n_columns = n_first + n_second;
        gradient.n_rows = gradient.values.size() / gradient.n_columns;
        pass_on(node, 0, gradient.column_range(0, n_first));
        pass_on(node, 1, gradient.column_range(n_first, n_second));
    }

    // Each row of the indices picks from a matrix of its own.
    void differentiate_get_rows(const ggml_tensor *node, const Matrix &gradient) {
        if (!tape_.depends_on_cache(tape_.input(node, 0))) {
            return;
        }
        const Matrix &indices = input_values(node, 1);
        Matrix sums = zeros_like(node->src[0]);
        for (size_t row = 0; row < gradient.n_rows; ++row) {
            const size_t first_source = row / indices.n_columns * node->src[0]->ne[1];
            add_row(gradient[row], sums[first_source + static_cast<size_t>(indices.values[row])], sums.n_columns);
        }
        pass_on(node, 0, sums);
    }

    // Whatever reads a cache comes after the write to it, so its gradient is now complete.
    void differentiate_cache_write(const ggml_tensor *node, const Matrix &gradient) {
        const Matrix &cells = input_values(node, 1);
        Matrix written = zeros_like(node->src[0]);
        for (size_t row = 0; row < cells.values.size(); ++row) {
            std::copy_n(gradient[static_cast<size_t>(cells.values[row])], written.n_columns, written[row]);
        }
        pass_on(node, 0, written);
        sink_(node, gradient);
    }

    // The weights are one matrix, or one for each head, or one for each expert.
    void differentiate_product(const ggml_tensor *node, const Matrix &gradient) {
        const ggml_tensor *weights = node->src[0];
        const ggml_tensor *input = node->src[1];
        const std::string name = original_name(weights);
        if (!weights_.has(name)) {
            return;
        }
        const size_t rows_per_matrix = gradient.n_rows / weights->ne[2];
        std::vector<std::vector<size_t>> rows_by_matrix(weights->ne[2]);
        for (size_t row = 0; row < gradient.n_rows; ++row) {
            const bool has_experts = node->op == GGML_OP_MUL_MAT_ID;
            const size_t matrix =
                has_experts ? static_cast<size_t>(input_values(node, 2).values[row]) : row / rows_per_matrix;
            rows_by_matrix[matrix].push_back(row);
        }

        Matrix sums = zeros_like(input);
        for (size_t matrix = 0; matrix < rows_by_matrix.size(); ++matrix) {
            const std::vector<size_t> &rows = rows_by_matrix[matrix];
            if (rows.empty()) {
                continue;
            }
            const Matrix part = weights_.multiply(gradient.rows_at(rows), name, matrix * weights->ne[1], pool_);
            for (size_t i = 0; i < rows.size(); ++i) {
                add_row(part[i], sums[repeated_row(node, input, rows[i])], sums.n_columns);
            }
        }
        pass_on(node, 1, sums);
    }

    const Tape &tape_;
    const ModelWeights &weights_;
    Pool &pool_;
    const CacheGradientSink &sink_;
    Gradients gradients_;
};

} // namespace

void backward(const Tape &tape, const ModelWeights &weights, const Matrix &logit_gradient, Pool &pool,
              const CacheGradientSink &sink) {
    BackwardPass(tape, weights, pool, sink).run(logit_gradient);
}

} // namespace kvseq::calibrate
