#include "calibrate/query_tap.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

namespace kvseq::calibrate {
namespace {

// llama.cpp names a node after its role and its layer, as in "kq-7".
bool name_starts_with(const ggml_tensor *node, std::string_view prefix) {
    return std::string_view(node->name).substr(0, prefix.size()) == prefix;
}

size_t layer_in_name(const ggml_tensor *node) { return std::strtoul(std::strrchr(node->name, '-') + 1, nullptr, 10); }

// Copies a tensor from its back end, as one matrix for each index of its third dimension. Returns none unless its rows
// are contiguous floats.
std::vector<Matrix> read_planes(const ggml_tensor *tensor) {
    if (tensor->type != GGML_TYPE_F32 || tensor->nb[0] != sizeof(float)) {
        return {};
    }
    Bytes bytes(libllama().ggml_nbytes(tensor));
    libllama().ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());

    const size_t n_columns = tensor->ne[0];
    const size_t n_rows = tensor->ne[1];
    std::vector<Matrix> planes(tensor->ne[2], Matrix(n_rows, n_columns));
    for (size_t plane = 0; plane < planes.size(); ++plane) {
        for (size_t row = 0; row < n_rows; ++row) {
            const size_t offset = plane * tensor->nb[2] + row * tensor->nb[1];
            std::memcpy(planes[plane][row], &bytes[offset], n_columns * sizeof(float));
        }
    }
    return planes;
}

// Estimates the rows' total variance as half the squared distance between two independent rows. It takes the median
// over such pairs, because a sink's row is thousands of times larger than the others.
float robust_variance(const Matrix &rows) {
    const size_t lag = rows.n_rows / 3; // Tokens this far apart are nearly independent.
    std::vector<float> squared_distances(rows.n_rows);
    for (size_t row = 0; row < rows.n_rows; ++row) {
        const float *other = rows[(row + lag) % rows.n_rows];
        for (size_t column = 0; column < rows.n_columns; ++column) {
            const float difference = rows[row][column] - other[column];
            squared_distances[row] += difference * difference;
        }
    }
    std::sort(squared_distances.begin(), squared_distances.end());
    const float median = squared_distances[squared_distances.size() / 2];
    return median / 2;
}

} // namespace

llama_context_params QueryTap::params_for(llama_context_params params) {
    params.cb_eval = on_node;
    params.cb_eval_user_data = this;
    return params;
}

std::vector<LayerQueries> QueryTap::evaluate(const LlamaContext &context, const Tokens &tokens, size_t first) {
    is_recording_ = true;
    // The logits are not used, but the last layer would skip any token that has none.
    context.evaluate(tokens, first, tokens.size(), /*logits_from=*/first);
    is_recording_ = false;
    return std::exchange(layers_, {});
}

bool QueryTap::on_node(ggml_tensor *node, bool is_asking, void *self) {
    QueryTap &tap = *static_cast<QueryTap *>(self);
    const bool is_flash_attention = node->op == GGML_OP_FLASH_ATTN_EXT;
    const bool is_scores = node->op == GGML_OP_MUL_MAT && name_starts_with(node, "kq-");
    if (is_asking) {
        return tap.is_recording_ && (is_flash_attention || is_scores || tap.is_awaited_residual(node));
    }

    if (is_flash_attention) {
        tap.record_attention(/*queries=*/node->src[0], /*keys=*/node->src[1], load<float>(node->op_params));
    } else if (is_scores) {
        // A later node applies the scale, so this takes the usual one.
        const ggml_tensor *queries = node->src[1];
        tap.record_attention(queries, /*keys=*/node->src[0], 1 / std::sqrt(static_cast<float>(queries->ne[0])));
    } else {
        tap.record_residual(node);
    }
    return true; // The evaluation goes on.
}

// The tap takes the first node after each attention that holds the residual stream. In most models that is the input
// of the feed-forward block, and in the others it is the layer's output.
bool QueryTap::is_awaited_residual(const ggml_tensor *node) const {
    const bool is_awaited = !layers_.empty() && layers_.back().residual_variance == 0;
    return is_awaited && (name_starts_with(node, "ffn_inp-") || name_starts_with(node, "l_out-"));
}

void QueryTap::record_attention(const ggml_tensor *queries, const ggml_tensor *keys, float score_scale) {
    LayerQueries &layer = layers_.emplace_back();
    layer.heads = read_planes(queries);
    layer.score_scale = score_scale;
    layer.first_key.resize(keys->ne[0] * keys->nb[0]);
    libllama().ggml_backend_tensor_get(keys, layer.first_key.data(), 0, layer.first_key.size());
}

void QueryTap::record_residual(const ggml_tensor *node) {
    const std::vector<Matrix> planes = read_planes(node);
    if (!planes.empty()) {
        layers_.back().model_layer = layer_in_name(node);
        layers_.back().residual_variance = robust_variance(planes[0]);
    }
}

} // namespace kvseq::calibrate
