#include "calibrate/automatic/dense_model.h"

#include <numeric>

namespace kvseq::calibrate {
namespace {

void require_size(bool fits, const std::string &name) {
    if (!fits) {
        fail(KVSEQ_ERR_MODEL, "its tensor ", name, " has an unexpected size");
    }
}

} // namespace

DenseModel::DenseModel(const Path &file, const ModelFacts &facts, const codec::Geometry &geometry) : weights(file) {
    epsilon = static_cast<float>(weights.metadata().number(facts.architecture + ".attention.layer_norm_rms_epsilon"));
    const GgufFile::Tensor embeddings = required_tensor(kEmbeddings);
    final_norm = read_vector("output_norm.weight", embeddings.columns, /*is_required=*/true);
    head = read_linear(weights.tensor("output.weight") ? "output" : "token_embd", embeddings.columns, embeddings.rows);
    for (size_t layer = 0; layer < geometry.layers.size(); ++layer) {
        blocks.push_back(read_block(layer, geometry.layers[layer], facts.n_heads));
    }
}

DenseModel::Block DenseModel::read_block(size_t layer, const codec::Heads &heads, size_t n_query_heads) {
    const std::string prefix = join("blk.", layer, ".");
    require_size(heads.head_v > 0 && n_query_heads > 0 && n_query_heads % heads.n_heads == 0, prefix + "attn_q");
    const size_t width = final_norm.size();
    Block block;
    block.attention_norm = read_vector(prefix + "attn_norm.weight", width, /*is_required=*/true);
    block.query_norm = read_vector(prefix + "attn_q_norm.weight", heads.head_k, /*is_required=*/false);
    block.key_norm = read_vector(prefix + "attn_k_norm.weight", heads.head_k, /*is_required=*/false);
    block.ffn_norm = read_vector(prefix + "ffn_norm.weight", width, /*is_required=*/true);

    const size_t query_width = n_query_heads * heads.head_k;
    const size_t value_width = heads.width() - heads.width_k();
    if (weights.tensor(prefix + "attn_qkv.weight")) {
        const auto parts = read_linears(prefix + "attn_qkv", width, {query_width, heads.width_k(), value_width});
        std::tie(block.query, block.key, block.value) = std::tie(parts[0], parts[1], parts[2]);
    } else {
        block.query = read_linear(prefix + "attn_q", width, query_width);
        block.key = read_linear(prefix + "attn_k", width, heads.width_k());
        block.value = read_linear(prefix + "attn_v", width, value_width);
    }
    block.output = read_linear(prefix + "attn_output", n_query_heads * heads.head_v, width);

    const size_t inner = required_tensor(prefix + "ffn_down.weight").columns;
    block.down = read_linear(prefix + "ffn_down", inner, width);
    if (weights.tensor(prefix + "ffn_gate.weight")) {
        block.gate = read_linear(prefix + "ffn_gate", width, inner);
        block.up = read_linear(prefix + "ffn_up", width, inner);
    } else {
        const auto parts = read_linears(prefix + "ffn_up", width, {inner, inner});
        std::tie(block.gate, block.up) = std::tie(parts[0], parts[1]);
    }
    return block;
}

std::vector<DenseModel::Linear> DenseModel::read_linears(const std::string &name, size_t n_inputs,
                                                         const std::vector<size_t> &sizes) {
    const size_t n_rows = std::accumulate(sizes.begin(), sizes.end(), size_t{0});
    const GgufFile::Tensor tensor = required_tensor(name + ".weight");
    require_size(tensor.columns == n_inputs && tensor.rows == n_rows && weights.has(name + ".weight"), name);
    const std::vector<float> bias = read_vector(name + ".bias", n_rows, /*is_required=*/false);
    const std::vector<float> scale = read_vector(name + ".scale", 1, /*is_required=*/false);
    n_weights += n_inputs * n_rows;

    std::vector<Linear> parts;
    size_t first_row = 0;
    for (const size_t size : sizes) {
        Linear &part = parts.emplace_back(Linear{name + ".weight", first_row, size, scale.empty() ? 1 : scale[0]});
        if (!bias.empty()) {
            part.bias.assign(bias.data() + first_row, bias.data() + first_row + size);
        }
        first_row += size;
    }
    return parts;
}

DenseModel::Linear DenseModel::read_linear(const std::string &name, size_t n_inputs, size_t n_outputs) {
    return read_linears(name, n_inputs, {n_outputs}).front();
}

std::vector<float> DenseModel::read_vector(const std::string &name, size_t size, bool is_required) const {
    if (!is_required && !weights.tensor(name)) {
        return {};
    }
    const GgufFile::Tensor tensor = required_tensor(name);
    require_size(tensor.columns == size && tensor.rows == 1, name);
    return weights.read(name);
}

GgufFile::Tensor DenseModel::required_tensor(const std::string &name) const {
    const std::optional<GgufFile::Tensor> tensor = weights.tensor(name);
    if (!tensor) {
        fail(KVSEQ_ERR_MODEL, "it has no tensor ", name);
    }
    return *tensor;
}

} // namespace kvseq::calibrate
