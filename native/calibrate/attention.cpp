#include "calibrate/attention.h"

#include "codec/lossy_v1/sequence.h"
#include "model/gguf_file.h"
#include "model/model_files.h"

#include <cmath>
#include <numeric>
#include <random>

namespace kvseq::calibrate {
namespace {

using codec::kSinkTokens;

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

Matrix read_matrix(const std::vector<GgufFile> &files, const std::string &name) {
    Matrix found;
    for (const GgufFile &file : files) {
        if (const auto tensor = file.tensor(name)) {
            found = Matrix(tensor->rows, tensor->columns);
            found.values = file.read_floats(*tensor);
        }
    }
    return found;
}

// For each query head, how far a value moves the layer's output; the identity if the projection cannot be
// found. MLA's values are the start of its keys, and go through a matrix of their own first.
std::vector<Matrix> output_metrics(const std::vector<GgufFile> &files, size_t layer, size_t n_heads,
                                   const codec::Heads &heads, Pool &pool) {
    const Matrix projection = read_matrix(files, join("blk.", layer, ".attn_output.weight"));
    const Matrix expansion = heads.head_v ? Matrix() : read_matrix(files, join("blk.", layer, ".attn_v_b.weight"));
    const size_t size = heads.head_v ? heads.head_v : heads.head_k,
                 head = heads.head_v ? size : expansion.n_rows / n_heads;
    const bool is_known = head > 0 && projection.n_columns == n_heads * head && expansion.n_columns <= size;
    std::vector<Matrix> metrics(n_heads, Matrix(size, size));
    pool.each(n_heads, [&](size_t h) {
        if (!is_known) {
            metrics[h].add_to_diagonal(1);
            return;
        }
        Matrix columns = columns_of(projection, h * head, head);
        if (!heads.head_v) {
            Matrix padded(head, size);
            for (size_t row = 0; row < head; ++row) {
                std::copy_n(expansion[h * head + row], expansion.n_columns, padded[row]);
            }
            columns = product(columns, padded);
        }
        metrics[h] = gram(columns, columns);
    });
    return metrics;
}

// Query i is at position `first` + i.
void causal_softmax(Matrix &scores, size_t first, size_t window, float scale) {
    for (size_t i = 0; i < scores.n_rows; ++i) {
        float *end = scores[i] + first + i + 1, *row = window && window <= first + i ? end - window : scores[i];
        std::fill(scores[i], row, 0.0F);
        const float top = *std::max_element(row, end);
        std::transform(row, end, row, [&](float score) { return std::exp(std::max((score - top) * scale, -20.0F)); });
        const float inverse = 1 / std::accumulate(row, end, 0.0F);
        std::transform(row, end, row, [&](float weight) { return weight * inverse; });
        std::fill(end, scores[i] + scores.n_columns, 0.0F);
    }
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

AttentionReader::AttentionReader(const Path &model, const codec::Geometry &geometry, size_t window, Pool &pool)
    : geometry_(geometry), window_(window), pool_(pool), back_(geometry.frequencies, 0, kFarthest, pool),
      forward_(negated(geometry.frequencies), 0, kFarthest, pool), early_(geometry.layers.size()) {
    for (const Path &path : model_files(model)) {
        files_.emplace_back(path, KVSEQ_ERR_MODEL);
    }
}

Matrix AttentionReader::seen_at_random(const Matrix &queries, size_t n_prefix, const codec::Heads &heads) const {
    std::mt19937 random(n_read_);
    Matrix seen(kPairs, queries.n_columns);
    for (size_t pair = 0; pair < kPairs; ++pair) {
        const size_t i = pair % queries.n_rows;
        std::copy_n(queries[i], queries.n_columns, seen[pair]);
        back_.undo(heads, n_prefix + i, seen[pair]);
        const size_t reach = pair % 3 ? n_prefix : kFarthest;
        forward_.undo(heads, random() % (window_ ? std::min(window_, reach) : reach), seen[pair]);
    }
    return mean_outer_product(seen);
}

Matrix AttentionReader::seen_by_effect(const Matrix &queries, const Matrix &effects, double total,
                                       const codec::Heads &heads) const {
    Matrix seen(kPairs, queries.n_columns);
    double sum = 0;
    for (size_t at = 0, pair = 0; at < effects.values.size(); ++at) {
        for (sum += effects.values[at]; pair < kPairs && sum * kPairs > total * (static_cast<double>(pair) + 0.5);
             ++pair) {
            std::copy_n(queries[at / effects.n_columns], queries.n_columns, seen[pair]);
            back_.undo(heads, at % effects.n_columns, seen[pair]);
        }
    }
    return mean_outer_product(seen);
}

std::vector<Matrix> AttentionReader::read_layer(const state::Kv &kv, size_t n_prefix, size_t layer,
                                                const QueryTap::Layer &queries) {
    const codec::Slice slice = geometry_.whole(layer);
    const size_t n_query_heads = queries.heads.size();
    Matrix cache(round_up(kv.n_tokens, 16), slice.width());
    codec::read_values(kv, slice, 0, kv.n_tokens, cache.rows());
    std::vector<Matrix> metrics;
    for (size_t part = 0; part < slice.n_parts(); ++part) {
        metrics.emplace_back(slice.part_size(part), slice.part_size(part));
    }

    std::vector<double> by_key(n_prefix);
    std::vector<Matrix> if_awake = metrics; // for each unit of squared attention weight
    double mean_squared_weights = 0;
    for (size_t h = 0; h < n_query_heads; ++h) {
        const size_t key_part = h * slice.n_heads / n_query_heads,
                     value_part = (slice.head_v ? slice.n_heads : 0) + key_part;
        const Matrix &output = outputs_[layer][h];
        const Matrix values = columns_of(cache, slice.part_offset(value_part), slice.part_size(value_part)),
                     projected = product(values, output);
        Matrix weights =
            product(queries.heads[h], columns_of(cache, slice.part_offset(key_part), slice.head_k).transposed());
        causal_softmax(weights, n_prefix, window_, queries.scale);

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
        const Matrix at_random = seen_at_random(queries.heads[h], n_prefix, slice);
        metrics[key_part].add(at_random, static_cast<float>(total) * per_query);
        metrics[key_part].add(seen_by_effect(queries.heads[h], effects, total, slice),
                              static_cast<float>(total) * per_query);
        metrics[value_part].add(output, static_cast<float>(squared_weights) * per_query);

        float variance = 0; // of the values, as the projection sees them
        for (size_t j = kSinkTokens + 1; j < n_prefix; ++j) {
            const float shared =
                std::inner_product(projected[j], projected[j] + slice.part_size(value_part), values[j - 1], 0.0F);
            variance += (value_norms[j] - shared) / static_cast<float>(n_prefix);
        }
        if_awake[key_part].add(at_random, std::max(variance, 0.0F) * queries.scale * queries.scale);
        if_awake[value_part].add(output);
        mean_squared_weights += squared_weights * per_query / static_cast<double>(n_query_heads);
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

Metrics AttentionReader::read(const state::Kv &kv, size_t n_prefix, std::vector<QueryTap::Layer> &queries) {
    // Some layers read another cache, and of those that share one, the first stands for all.
    std::vector<QueryTap::Layer> readers;
    for (size_t layer = 0; layer < geometry_.layers.size(); ++layer) {
        const codec::Heads &heads = geometry_.layers[layer];
        Bytes key(size_t{2} * heads.head_k);
        kv.read({layer, 0, key.size()}, 0, 1, key.data(), 0);
        const auto found = std::find_if(queries.begin(), queries.end(), [&](const QueryTap::Layer &tapped) {
            return tapped.first_key == key && tapped.spread > 0 && !tapped.heads.empty() &&
                   tapped.heads.size() % heads.n_heads == 0 && tapped.heads[0].n_columns == heads.head_k &&
                   tapped.heads[0].n_rows == kv.n_tokens - n_prefix;
        });
        if (found == queries.end()) {
            fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its graph does not show what reads layer ", layer,
                 " of its cache");
        }
        readers.push_back(std::exchange(*found, {}));
        if (n_read_ == 0) {
            outputs_.push_back(output_metrics(files_, readers.back().index, readers.back().heads.size(), heads, pool_));
        }
    }
    queries = std::move(readers);
    Metrics metrics(geometry_.layers.size());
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
