#include "calibrate/output_metrics.h"

#include "base/error.h"
#include "model/model_files.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

// Returns an empty matrix if no file has that tensor.
Matrix read_weights(const std::vector<GgufFile> &files, size_t model_layer, const char *name) {
    Matrix weights;
    for (const GgufFile &file : files) {
        if (const auto tensor = file.tensor(join("blk.", model_layer, ".", name, ".weight"))) {
            weights = Matrix(tensor->rows, tensor->columns);
            weights.values = file.read_floats(*tensor);
        }
    }
    return weights;
}

// MLA caches no values. A head's value is `up_projection` times the latent vector with which the key starts. This
// returns the head's rows of that matrix, with zeros for the rest of the key.
Matrix key_to_value_map(const Matrix &up_projection, size_t head, size_t value_size, size_t key_size) {
    Matrix map(value_size, key_size);
    for (size_t row = 0; row < value_size; ++row) {
        std::copy_n(up_projection[head * value_size + row], up_projection.n_columns, map[row]);
    }
    return map;
}

} // namespace

std::vector<GgufFile> open_model_files(const Path &model) {
    std::vector<GgufFile> files;
    for (const Path &path : model_files(model)) {
        files.emplace_back(path, KVSEQ_ERR_MODEL);
    }
    return files;
}

std::vector<Matrix> read_output_metrics(const std::vector<GgufFile> &files, size_t model_layer, size_t n_query_heads,
                                        const codec::Heads &heads, Pool &pool) {
    const bool is_mla = heads.head_v == 0;
    const Matrix projection = read_weights(files, model_layer, "attn_output");
    const Matrix up_projection = is_mla ? read_weights(files, model_layer, "attn_v_b") : Matrix();
    const size_t cached_size = is_mla ? heads.head_k : heads.head_v;
    const size_t value_size = is_mla ? up_projection.n_rows / n_query_heads : heads.head_v;

    std::vector<Matrix> metrics(n_query_heads, Matrix(cached_size, cached_size));
    const bool has_expected_shape =
        value_size > 0 && projection.n_columns == n_query_heads * value_size && up_projection.n_columns <= cached_size;
    if (!has_expected_shape) {
        for (Matrix &metric : metrics) {
            metric.add_to_diagonal(1);
        }
        return metrics;
    }

    pool.each(n_query_heads, [&](size_t head) {
        Matrix head_projection = projection.column_range(head * value_size, value_size);
        if (is_mla) {
            head_projection = product(head_projection, key_to_value_map(up_projection, head, value_size, cached_size));
        }
        metrics[head] = transposed_product(head_projection, head_projection);
    });
    return metrics;
}

} // namespace kvseq::calibrate
