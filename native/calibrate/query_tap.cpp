#include "calibrate/query_tap.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvseq::calibrate {
namespace {

// A tensor of floats, as one matrix for each index of its third dimension; none if it is of another type.
std::vector<Matrix> planes_of(const ggml_tensor *tensor) {
    if (tensor->type != GGML_TYPE_F32 || tensor->nb[0] != sizeof(float)) {
        return {};
    }
    Bytes raw(libllama().ggml_nbytes(tensor));
    libllama().ggml_backend_tensor_get(tensor, raw.data(), 0, raw.size());
    std::vector<Matrix> planes(tensor->ne[2], Matrix(tensor->ne[1], tensor->ne[0]));
    for (size_t plane = 0; plane < planes.size(); ++plane) {
        for (size_t row = 0; row < planes[plane].n_rows; ++row) {
            std::memcpy(planes[plane][row], &raw[plane * tensor->nb[2] + row * tensor->nb[1]],
                        tensor->ne[0] * sizeof(float));
        }
    }
    return planes;
}

// Half the median squared distance between two rows, far apart. A median, since a sink is thousands of times larger.
float spread_of(const Matrix &rows) {
    std::vector<float> distances(rows.n_rows);
    for (size_t i = 0; i < rows.n_rows; ++i) {
        const float *other = rows[(i + rows.n_rows / 3) % rows.n_rows];
        for (size_t c = 0; c < rows.n_columns; ++c) {
            distances[i] += (rows[i][c] - other[c]) * (rows[i][c] - other[c]);
        }
    }
    std::sort(distances.begin(), distances.end());
    return distances[distances.size() / 2] / 2;
}

} // namespace

llama_context_params QueryTap::params_for(llama_context_params params) {
    params.cb_eval = observe;
    params.cb_eval_user_data = this;
    return params;
}

bool QueryTap::observe(ggml_tensor *node, bool ask, void *self) {
    QueryTap &tap = *static_cast<QueryTap *>(self);
    const auto is_named = [&](std::string_view prefix) {
        return std::string_view(node->name).substr(0, prefix.size()) == prefix;
    };
    const bool flash = node->op == GGML_OP_FLASH_ATTN_EXT, scores = node->op == GGML_OP_MUL_MAT && is_named("kq-");
    // The first sight of the stream after attention: before the feed-forward block, in most models.
    const bool stream =
        (is_named("ffn_inp-") || is_named("l_out-")) && !tap.layers_.empty() && tap.layers_.back().spread == 0;
    if (ask) {
        return tap.listening_ && (flash || scores || stream);
    }
    const ggml_tensor *source = flash ? node->src[0] : scores ? node->src[1] : node;
    std::vector<Matrix> planes = planes_of(source);
    if (flash || scores) {
        tap.layers_.push_back({std::move(planes), flash ? load<float>(node->op_params)
                                                        : 1 / std::sqrt(static_cast<float>(source->ne[0]))});
        const ggml_tensor *keys = node->src[flash ? 1 : 0];
        Bytes &first = tap.layers_.back().first_key = Bytes(keys->ne[0] * keys->nb[0]);
        libllama().ggml_backend_tensor_get(keys, first.data(), 0, first.size());
    } else if (!planes.empty()) {
        tap.layers_.back().index = std::strtoul(std::strrchr(node->name, '-') + 1, nullptr, 10);
        tap.layers_.back().spread = spread_of(planes[0]);
    }
    return true;
}

std::vector<QueryTap::Layer> QueryTap::evaluate(const LlamaContext &runner, const Tokens &tokens, size_t first) {
    listening_ = true;
    runner.evaluate(tokens, first, tokens.size(), first); // the last layer skips tokens without logits
    listening_ = false;
    return std::exchange(layers_, {});
}

} // namespace kvseq::calibrate
