#include "calibrate/attention.h"

#include "codec/sequence.h"
#include "host/gguf_file.h"

#include <cmath>
#include <numeric>
#include <random>

namespace kvseq::calibrate {
namespace {

using codec::kSinkTokens;
using host::api;

constexpr size_t kFarthest = 8192; // between a query and a key
constexpr size_t kPairs = 1024;    // sampled for each head
// A head that rests on the sinks all through the sample may wake on other text. So every head counts
// as doing this share of its layer's mean work, on top of its own.
constexpr double kLeastAwake = 0.1;

std::vector<float> negated(std::vector<float> values) {
    std::transform(values.begin(), values.end(), values.begin(), std::negate<>());
    return values;
}

Matrix columns_of(const Matrix &m, size_t first, size_t count) {
    Matrix part(m.n_rows, count);
    for (size_t row = 0; row < m.n_rows; ++row) {
        std::copy_n(m[row] + first, count, part[row]);
    }
    return part;
}

// The identity, for a model whose projection cannot be found.
std::vector<Matrix> output_metrics(const std::vector<host::GgufFile> &files, size_t layer, size_t n_heads, size_t head,
                                   Pool &pool) {
    Matrix projection;
    for (const host::GgufFile &file : files) {
        if (const auto tensor = file.tensor(join("blk.", layer, ".attn_output.weight"));
            tensor && tensor->columns == n_heads * head) {
            projection = Matrix(tensor->rows, tensor->columns);
            projection.values = file.read_floats(*tensor);
        }
    }
    std::vector<Matrix> metrics(n_heads);
    pool.each(n_heads, [&](size_t h) {
        const Matrix columns = columns_of(projection, h * head, head);
        metrics[h] = gram(columns, columns);
        metrics[h].add_to_diagonal(projection.n_rows ? 0 : 1);
    });
    return metrics;
}

// Query i is at position `first` + i.
void causal_softmax(Matrix &scores, size_t first, float scale) {
    for (size_t i = 0; i < scores.n_rows; ++i) {
        float *row = scores[i], *end = row + first + i + 1;
        const float top = *std::max_element(row, end);
        std::transform(row, end, row, [&](float score) { return std::exp(std::max((score - top) * scale, -20.0F)); });
        const float inverse = 1 / std::accumulate(row, end, 0.0F);
        std::transform(row, end, row, [&](float weight) { return weight * inverse; });
        std::fill(end, row + scores.n_columns, 0.0F);
    }
}

// A tensor of floats, as one matrix for each index of its third dimension; none if it is of another type.
std::vector<Matrix> planes_of(const ggml_tensor *tensor) {
    if (tensor->type != GGML_TYPE_F32 || tensor->nb[0] != sizeof(float)) {
        return {};
    }
    Bytes raw(api().ggml_nbytes(tensor));
    api().ggml_backend_tensor_get(tensor, raw.data(), 0, raw.size());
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

Matrix mean_outer_product(const Matrix &rows) {
    Matrix sum = gram(rows, rows);
    sum.scale(1 / static_cast<float>(rows.n_rows));
    return sum;
}

std::vector<float> row_products(const Matrix &a, const Matrix &b) {
    std::vector<float> products(a.n_rows);
    for (size_t row = 0; row < a.n_rows; ++row) {
        products[row] = std::inner_product(a[row], a[row] + a.n_columns, b[row], 0.0F);
    }
    return products;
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
    } else if (!planes.empty()) {
        tap.layers_.back().spread = spread_of(planes[0]);
    }
    return true;
}

std::vector<QueryTap::Layer> QueryTap::evaluate(const host::Runner &runner, const Tokens &tokens, size_t first) {
    listening_ = true;
    runner.evaluate(tokens, first, tokens.size(), first); // the last layer skips tokens without logits
    listening_ = false;
    return std::exchange(layers_, {});
}

AttentionReader::AttentionReader(const Path &model, const host::ModelFacts &facts, const codec::Geometry &geometry,
                                 Pool &pool)
    : geometry_(geometry), pool_(pool), n_query_heads_(facts.n_heads), back_(geometry.frequencies, 0, kFarthest, pool),
      forward_(negated(geometry.frequencies), 0, kFarthest, pool), early_(geometry.n_layers) {
    std::vector<host::GgufFile> files;
    for (const Path &path : host::model_files(model)) {
        files.emplace_back(path, KVSEQ_ERR_MODEL);
    }
    for (size_t layer = 0; layer < geometry.n_layers; ++layer) {
        outputs_.push_back(output_metrics(files, layer, n_query_heads_, geometry.head_v, pool));
    }
}

Matrix AttentionReader::seen_at_random(const Matrix &queries, size_t n_prefix, codec::Pairing pairing) const {
    std::mt19937 random(n_read_);
    Matrix seen(kPairs, queries.n_columns);
    for (size_t pair = 0; pair < kPairs; ++pair) {
        const size_t i = pair % queries.n_rows;
        std::copy_n(queries[i], queries.n_columns, seen[pair]);
        back_.undo(pairing, n_prefix + i, seen[pair]);
        forward_.undo(pairing, random() % (pair % 3 ? n_prefix : kFarthest), seen[pair]);
    }
    return mean_outer_product(seen);
}

Matrix AttentionReader::seen_by_effect(const Matrix &queries, const Matrix &effects, double total,
                                       codec::Pairing pairing) const {
    Matrix seen(kPairs, queries.n_columns);
    double sum = 0;
    for (size_t at = 0, pair = 0; at < effects.values.size(); ++at) {
        for (sum += effects.values[at]; pair < kPairs && sum * kPairs > total * (static_cast<double>(pair) + 0.5);
             ++pair) {
            std::copy_n(queries[at / effects.n_columns], queries.n_columns, seen[pair]);
            back_.undo(pairing, at % effects.n_columns, seen[pair]);
        }
    }
    return mean_outer_product(seen);
}

std::vector<Matrix> AttentionReader::read_layer(const state::Kv &kv, size_t n_prefix, size_t layer,
                                                const QueryTap::Layer &queries) {
    const codec::Slice slice{static_cast<uint32_t>(layer), 0, geometry_.n_heads, geometry_.head_k, geometry_.head_v};
    Matrix cache(round_up(kv.n_tokens, 16), slice.width());
    codec::read_values(kv, slice, 0, kv.n_tokens, cache.rows());
    std::vector<Matrix> metrics;
    for (size_t part = 0; part < slice.n_parts(); ++part) {
        metrics.emplace_back(slice.part_size(part), slice.part_size(part));
    }

    std::vector<double> by_key(n_prefix);
    std::vector<Matrix> if_awake = metrics; // for each unit of squared attention weight
    double mean_squared_weights = 0;
    for (size_t h = 0; h < n_query_heads_; ++h) {
        const size_t key_part = h * slice.n_heads / n_query_heads_, value_part = slice.n_heads + key_part;
        const Matrix &output = outputs_[layer][h];
        const Matrix values = columns_of(cache, slice.part_offset(value_part), slice.head_v),
                     projected = product(values, output);
        Matrix weights =
            product(queries.heads[h], columns_of(cache, slice.part_offset(key_part), slice.head_k).transposed());
        causal_softmax(weights, n_prefix, queries.scale);

        // A score moves the output towards its value: by weight * (value - output).
        const Matrix results = product(weights, values);
        const std::vector<float> value_norms = row_products(projected, values),
                                 result_norms = row_products(product(results, output), results);
        Matrix effects = product(results, projected.transposed());
        double squared_weights = 0, total = 0;
        for (size_t i = 0; i < effects.n_rows; ++i) {
            for (size_t j = 0; j < effects.n_columns; ++j) {
                const float squared = j < n_prefix ? weights[i][j] * weights[i][j] : 0;
                const float effect = squared * queries.scale * queries.scale *
                                     std::max(value_norms[j] - 2 * effects[i][j] + result_norms[i], 0.0F);
                by_key[std::min(j, n_prefix - 1)] += effect;
                effects[i][j] = j < kSinkTokens ? 0 : effect;
                squared_weights += j < kSinkTokens ? 0 : squared;
                total += effects[i][j];
            }
        }
        const float per_query = 1 / static_cast<float>(effects.n_rows);
        // The pairs that mattered in a little text overfit, and are all near. So as many again are at random.
        const Matrix at_random = seen_at_random(queries.heads[h], n_prefix, geometry_.pairing[layer]);
        metrics[key_part].add(at_random, static_cast<float>(total) * per_query);
        metrics[key_part].add(seen_by_effect(queries.heads[h], effects, total, geometry_.pairing[layer]),
                              static_cast<float>(total) * per_query);
        metrics[value_part].add(output, static_cast<float>(squared_weights) * per_query);

        float variance = 0; // of the values, as the projection sees them
        for (size_t j = kSinkTokens + 1; j < n_prefix; ++j) {
            const float shared = std::inner_product(projected[j], projected[j] + slice.head_v, values[j - 1], 0.0F);
            variance += (value_norms[j] - shared) / static_cast<float>(n_prefix);
        }
        if_awake[key_part].add(at_random, std::max(variance, 0.0F) * queries.scale * queries.scale);
        if_awake[value_part].add(output);
        mean_squared_weights += squared_weights * per_query / static_cast<double>(n_query_heads_);
    }
    for (size_t part = 0; part < metrics.size(); ++part) {
        metrics[part].add(if_awake[part], static_cast<float>(kLeastAwake * mean_squared_weights));
    }
    const double typical =
        std::accumulate(by_key.begin() + kSinkTokens, by_key.end(), 1e-30) / static_cast<double>(n_prefix);
    for (size_t j = 0; j < kSinkTokens; ++j) {
        early_[layer][j] += by_key[j] / typical;
    }
    return metrics;
}

Metrics AttentionReader::read(const state::Kv &kv, size_t n_prefix, const std::vector<QueryTap::Layer> &queries) {
    bool usual = queries.size() == geometry_.n_layers;
    for (const QueryTap::Layer &layer : queries) {
        usual &= layer.spread > 0 && layer.heads.size() == n_query_heads_ &&
                 layer.heads[0].n_columns == geometry_.head_k && layer.heads[0].n_rows == kv.n_tokens - n_prefix;
    }
    if (!usual) {
        fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its graph is not laid out as a plain transformer's");
    }
    Metrics metrics(geometry_.n_layers);
    pool_.each(metrics.size(), [&](size_t layer) { metrics[layer] = read_layer(kv, n_prefix, layer, queries[layer]); });
    ++n_read_;
    return metrics;
}

uint32_t AttentionReader::count_sinks() const {
    // An exact token costs as much as 20 coded ones, and pays when it has the effect of about this many.
    constexpr double kSinkEffect = 30;
    uint32_t count = 1;
    for (uint32_t j = 1; j < kSinkTokens; ++j) {
        const double sum = std::accumulate(early_.begin(), early_.end(), 0.0,
                                           [&](double s, const auto &layer) { return s + layer[j]; });
        count = sum > kSinkEffect * static_cast<double>(early_.size() * n_read_) ? j + 1 : count;
    }
    return count;
}

} // namespace kvseq::calibrate
