// The tensors of a dense transformer: Llama's, with the biases, the norms on queries and keys and the fused matrices
// that Qwen and Phi add.
#pragma once

#include "calibrate/common/weights.h"
#include "codec/common/geometry.h"
#include "model/facts.h"

namespace kvseq::calibrate {

struct DenseModel {
    static constexpr const char *kEmbeddings = "token_embd.weight";

    // Some rows of a tensor.
    struct Linear {
        std::string name;
        size_t first_row = 0;
        size_t n_outputs = 0;
        float scale = 1;         // of the whole matrix, which NVFP4 weights have
        std::vector<float> bias; // may be empty
    };
    struct Block {
        std::vector<float> attention_norm;
        std::vector<float> query_norm; // may be empty, as may the next
        std::vector<float> key_norm;
        std::vector<float> ffn_norm;
        Linear query, key, value, output;
        Linear gate, up, down;
    };

    ModelWeights weights;
    float epsilon = 0; // of the norms
    std::vector<Block> blocks;
    std::vector<float> final_norm;
    Linear head;
    uint64_t n_weights = 0;

    // This reads the small tensors. Throws KVSEQ_ERR_MODEL if the file lacks a tensor, or one has another size.
    DenseModel(const Path &file, const ModelFacts &facts, const codec::Geometry &geometry);

  private:
    Block read_block(size_t layer, const codec::Heads &heads, size_t n_query_heads);
    // Cuts a matrix's rows into parts of those sizes.
    std::vector<Linear> read_linears(const std::string &name, size_t n_inputs, const std::vector<size_t> &sizes);
    Linear read_linear(const std::string &name, size_t n_inputs, size_t n_outputs);
    std::vector<float> read_vector(const std::string &name, size_t size, bool is_required) const;
    GgufFile::Tensor required_tensor(const std::string &name) const;
};

} // namespace kvseq::calibrate
