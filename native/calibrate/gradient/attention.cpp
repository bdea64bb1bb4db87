#include "calibrate/gradient/attention.h"

#include "calibrate/algebra/attention_head.h"

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {
namespace {

// The factor by which ALiBi multiplies a head's mask.
float alibi_slope(float max_bias, size_t head, size_t n_heads) {
    const size_t power_of_two = size_t{1} << (bit_width(n_heads) - 1);
    const size_t half_steps = head < power_of_two ? 2 * (head + 1) : 2 * (head - power_of_two) + 1;
    return std::exp2(-max_bias * static_cast<float>(half_steps) / static_cast<float>(2 * power_of_two));
}

// Returns the mask with a column for each of the cache's cells, and then masked columns up to `n_columns`.
Matrix mask_by_cell(const Tape &tape, const ggml_tensor *node, size_t n_columns) {
    const Matrix &mask = tape.values(tape.input(node, kAttentionMask));
    const ggml_tensor *cells = tape.input(node, kAttentionCells);
    Matrix by_cell(mask.n_rows, n_columns);
    std::fill(by_cell.values.begin(), by_cell.values.end(), -INFINITY);
    for (size_t column = 0; column < mask.n_columns; ++column) {
        const float cell = cells ? tape.values(cells).values[column] : static_cast<float>(column);
        if (cell < 0) {
            continue; // padding
        }
        for (size_t query = 0; query < mask.n_rows; ++query) {
            by_cell[query][static_cast<size_t>(cell)] = mask[query][column];
        }
    }
    return by_cell;
}

} // namespace

void differentiate_attention(const Tape &tape, const ggml_tensor *node, const Matrix &output_gradient,
                             Gradients &gradients, Pool &pool) {
    // The inputs' rows go by head and then by position. The output's go by position and then by head.
    const ggml_tensor *query_tensor = tape.input(node, kAttentionQueries);
    const ggml_tensor *key_tensor = tape.input(node, kAttentionKeys);
    const ggml_tensor *value_tensor = tape.input(node, kAttentionValues);
    const ggml_tensor *sinks = tape.input(node, kAttentionSinks);
    const size_t n_queries = query_tensor->ne[1];
    const size_t n_heads = query_tensor->ne[2];
    const size_t n_cells = key_tensor->ne[1];
    const size_t n_kv_heads = key_tensor->ne[2];
    const size_t group_size = n_heads / n_kv_heads;
    const auto params = load<AttentionParams>(node->op_params);

    const Matrix mask = mask_by_cell(tape, node, round_up(n_cells, kColumnMultiple));
    const Matrix &all_queries = tape.values(query_tensor);
    // Each of these is overwritten with its gradient, a head at a time.
    Matrix all_keys = read_tensor(key_tensor);
    Matrix all_values = read_tensor(value_tensor);
    Matrix query_gradients = zeros_like(query_tensor);

    pool.each(n_kv_heads, [&](size_t kv_head) {
        const CachedHead keys(all_keys.row_range(kv_head * n_cells, n_cells));
        const CachedHead values(all_values.row_range(kv_head * n_cells, n_cells));
        Matrix key_gradient(keys.rows.n_rows, keys.rows.n_columns);
        Matrix value_gradient(values.rows.n_rows, values.rows.n_columns);
        for (size_t head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
            Matrix head_gradient(n_queries, output_gradient.n_columns);
            for (size_t query = 0; query < n_queries; ++query) {
                std::copy_n(output_gradient[query * n_heads + head], head_gradient.n_columns, head_gradient[query]);
            }
            const float sink = sinks ? tape.values(sinks).values[head] : -INFINITY;
            const ScoreTerms terms{params, mask, alibi_slope(params.max_bias, head, n_heads), sink};
            const Matrix queries = all_queries.row_range(head * n_queries, n_queries);
            const HeadGradients of_head = differentiate_head(queries, head_gradient, terms, keys, values);
            std::copy(of_head.queries.values.begin(), of_head.queries.values.end(), query_gradients[head * n_queries]);
            key_gradient.add(of_head.keys);
            value_gradient.add(of_head.values);
        }
        std::copy_n(key_gradient[0], n_cells * all_keys.n_columns, all_keys[kv_head * n_cells]);
        std::copy_n(value_gradient[0], n_cells * all_values.n_columns, all_values[kv_head * n_cells]);
    });

    gradients.add(query_tensor, query_gradients);
    gradients.add(key_tensor, all_keys);
    gradients.add(value_tensor, all_values);
}

} // namespace kvseq::calibrate
