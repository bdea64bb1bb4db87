#include "calibrate/attention.h"

#include "base/error.h"
#include "calibrate/output_metrics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

namespace kvseq::calibrate {
namespace {

using codec::kSinkTokens;

// The longest distance between a query and a key that the metrics allow for.
constexpr size_t kMaxDistance = 8192;
// How many pairs of a query and a key are sampled for each head.
constexpr size_t kSampledPairs = 1024;
// One in this many random pairs may be as far apart as kMaxDistance. The others are within the prefix's length.
constexpr size_t kDistantPairPeriod = 3;

// A head that attends only to the sinks throughout the sample may be active on other text. So every head is credited
// with this share of its layer's mean activity, on top of its own.
constexpr double kMinActivity = 0.1;

std::vector<float> negated(std::vector<float> values) {
    for (float &value : values) {
        value = -value;
    }
    return values;
}

float dot(const float *a, const float *b, size_t count) { return std::inner_product(a, a + count, b, 0.0F); }

// Returns the dot product of each row of `a` with the same row of `b`.
std::vector<float> row_dots(const Matrix &a, const Matrix &b) {
    std::vector<float> dots(a.n_rows);
    for (size_t row = 0; row < a.n_rows; ++row) {
        dots[row] = dot(a[row], b[row], a.n_columns);
    }
    return dots;
}

// Returns the mean of x * transpose(x) over the rows x.
Matrix second_moment(const Matrix &rows) {
    Matrix moment = transposed_product(rows, rows);
    moment.scale(1 / static_cast<float>(rows.n_rows));
    return moment;
}

// Turns the scores in [first, last) into attention weights.
void softmax_in_place(float *first, float *last, float score_scale) {
    constexpr float kMinExponent = -20; // Smaller weights do not matter, and their squares could become denormal.
    const float max_score = *std::max_element(first, last);
    for (float *score = first; score != last; ++score) {
        *score = std::exp(std::max((*score - max_score) * score_scale, kMinExponent));
    }
    const float inverse_sum = 1 / std::accumulate(first, last, 0.0F);
    for (float *weight = first; weight != last; ++weight) {
        *weight *= inverse_sum;
    }
}

// Returns causal attention weights, with a row for each query and a column for each key. Query i is at position
// `n_prefix` + i.
Matrix attention_weights(const Matrix &queries, const Matrix &keys, float score_scale, size_t n_prefix, size_t window) {
    Matrix weights = product(queries, keys.transposed());
    for (size_t query = 0; query < weights.n_rows; ++query) {
        const size_t visible_end = n_prefix + query + 1;
        const size_t visible_begin = window != 0 && window < visible_end ? visible_end - window : 0;
        float *row = weights[query];
        std::fill(row, row + visible_begin, 0.0F);
        softmax_in_place(row + visible_begin, row + visible_end, score_scale);
        std::fill(row + visible_end, row + weights.n_columns, 0.0F);
    }
    return weights;
}

// What one query head does with the prefix. The "effect" of a pair of a query and a key is the squared move of the
// residual stream for a unit error in their q . k, which is |w[j] * scale * W (v[j] - r)|^2.
struct HeadActivity {
    // These three leave out the sinks, which the codec treats apart.
    Matrix effects; // by query and key
    double total_effect = 0;
    double total_squared_weight = 0;

    float value_variance = 0; // of W v, over the prefix
};

// Also adds each key's effects, a sink's too, to `effect_by_key`, which has an item for each token of the prefix.
HeadActivity measure_head(const Matrix &weights, const Matrix &values, const Matrix &output_metric, float score_scale,
                          std::vector<double> &effect_by_key) {
    const size_t n_prefix = effect_by_key.size();

    // |W (v - r)|^2 = |W v|^2 - 2 (W v) . (W r) + |W r|^2, so matrix products give it for all pairs at once.
    const Matrix metric_values = product(values, output_metric);
    const Matrix results = product(weights, values);
    const std::vector<float> value_energies = row_dots(metric_values, values);
    const std::vector<float> result_energies = row_dots(product(results, output_metric), results);
    const Matrix cross_terms = product(results, metric_values.transposed());

    HeadActivity activity;
    activity.effects = Matrix(weights.n_rows, n_prefix);
    for (size_t query = 0; query < weights.n_rows; ++query) {
        for (size_t key = 0; key < n_prefix; ++key) {
            const float squared_weight = weights[query][key] * weights[query][key];
            const float squared_distance =
                std::max(value_energies[key] - 2 * cross_terms[query][key] + result_energies[query], 0.0F);
            const float effect = squared_weight * score_scale * score_scale * squared_distance;
            effect_by_key[key] += effect;
            if (key >= kSinkTokens) {
                activity.effects[query][key] = effect;
                activity.total_effect += effect;
                activity.total_squared_weight += squared_weight;
            }
        }
    }

    // The variance is the mean energy less the squared mean, for which the product of neighbouring values stands in.
    float variance = 0;
    for (size_t key = kSinkTokens + 1; key < n_prefix; ++key) {
        const float neighbour_product = dot(metric_values[key], values[key - 1], values.n_columns);
        variance += (value_energies[key] - neighbour_product) / static_cast<float>(n_prefix);
    }
    activity.value_variance = std::max(variance, 0.0F);
    return activity;
}

std::vector<Matrix> zero_metrics(const codec::Heads &heads) {
    std::vector<Matrix> metrics;
    for (size_t part = 0; part < heads.n_parts(); ++part) {
        metrics.emplace_back(heads.part_size(part), heads.part_size(part));
    }
    return metrics;
}

// Returns whether these are `n_queries` queries for a cache layer with those heads and that first key.
bool reads_layer(const LayerQueries &queries, const codec::Heads &heads, const Bytes &first_key, size_t n_queries) {
    const bool is_complete = queries.residual_variance > 0 && !queries.heads.empty();
    if (!is_complete || queries.first_key != first_key) {
        return false;
    }
    return queries.heads.size() % heads.n_heads == 0 && queries.heads[0].n_columns == heads.head_k &&
           queries.heads[0].n_rows == n_queries;
}

} // namespace

AttentionReader::AttentionReader(const Path &model, const codec::Geometry &geometry, size_t window, Pool &pool)
    : geometry_(geometry), window_(window), pool_(pool), model_files_(open_model_files(model)),
      rope_(geometry.frequencies, 0, kMaxDistance, pool),
      inverse_rope_(negated(geometry.frequencies), 0, kMaxDistance, pool), sink_effects_(geometry.layers.size()) {}

std::vector<LayerQueries> AttentionReader::match_layers(const state::Kv &kv, size_t n_prefix,
                                                        std::vector<LayerQueries> candidates) const {
    // Some of the model's layers read another cache. Where several share a layer of this one, the first stands for all.
    std::vector<LayerQueries> matched;
    for (size_t layer = 0; layer < geometry_.layers.size(); ++layer) {
        const codec::Heads &heads = geometry_.layers[layer];
        Bytes first_key(sizeof(uint16_t) * heads.head_k); // The cache is f16.
        const state::Columns first_head{layer, 0, first_key.size()};
        kv.read(first_head, /*first=*/0, /*count=*/1, first_key.data(), /*stride=*/0);

        const auto found = std::find_if(candidates.begin(), candidates.end(), [&](const LayerQueries &candidate) {
            return reads_layer(candidate, heads, first_key, kv.n_tokens - n_prefix);
        });
        if (found == candidates.end()) {
            fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its graph does not show what reads layer ", layer,
                 " of its cache");
        }
        matched.push_back(std::move(*found));
        candidates.erase(found);
    }
    return matched;
}

Metrics AttentionReader::read(const state::Kv &kv, size_t n_prefix, const std::vector<LayerQueries> &queries) {
    const size_t n_layers = geometry_.layers.size();
    // Only the queries tell which of the model's layers these are, so the weights could not be read any sooner.
    if (output_metrics_.empty()) {
        for (size_t layer = 0; layer < n_layers; ++layer) {
            output_metrics_.push_back(read_output_metrics(model_files_, queries[layer].model_layer,
                                                          queries[layer].heads.size(), geometry_.layers[layer], pool_));
        }
    }
    Metrics metrics(n_layers);
    pool_.each(n_layers, [&](size_t layer) { metrics[layer] = read_layer(kv, n_prefix, layer, queries[layer]); });
    ++n_texts_read_;
    return metrics;
}

std::vector<Matrix> AttentionReader::read_layer(const state::Kv &kv, size_t n_prefix, size_t layer,
                                                const LayerQueries &queries) {
    const codec::Slice slice = geometry_.whole(layer);
    Matrix cache(round_up(kv.n_tokens, kColumnMultiple), slice.width());
    codec::read_values(kv, slice, 0, kv.n_tokens, cache.rows());

    std::vector<Matrix> metrics = zero_metrics(slice);
    // What the metrics would be if each head attended to typical tokens, for each unit of squared attention weight.
    std::vector<Matrix> metrics_if_active = zero_metrics(slice);
    double mean_squared_weight = 0;
    std::vector<double> effect_by_key(n_prefix);

    const size_t n_query_heads = queries.heads.size();
    const float scale = queries.score_scale;
    for (size_t head = 0; head < n_query_heads; ++head) {
        // A group of query heads shares one K head and one V head. With MLA, the keys serve as the values too.
        const size_t key_part = head * slice.n_heads / n_query_heads;
        const size_t value_part = slice.head_v != 0 ? slice.n_heads + key_part : key_part;
        const Matrix keys = cache.column_range(slice.part_offset(key_part), slice.part_size(key_part));
        const Matrix values = cache.column_range(slice.part_offset(value_part), slice.part_size(value_part));
        const Matrix &head_queries = queries.heads[head];
        const Matrix &output_metric = output_metrics_[layer][head];

        const Matrix weights = attention_weights(head_queries, keys, scale, n_prefix, window_);
        const HeadActivity activity = measure_head(weights, values, output_metric, scale, effect_by_key);
        const float per_query = 1 / static_cast<float>(head_queries.n_rows);
        const float effect_per_query = static_cast<float>(activity.total_effect) * per_query;

        // The pairs that mattered in a small sample are all close together, and would overfit it. So pairs at random
        // distances count as much again.
        const Matrix random_moment = query_moment_at_random(head_queries, n_prefix, slice);
        const Matrix effect_moment =
            query_moment_by_effect(head_queries, activity.effects, activity.total_effect, slice);
        metrics[key_part].add(random_moment, effect_per_query);
        metrics[key_part].add(effect_moment, effect_per_query);
        metrics[value_part].add(output_metric, static_cast<float>(activity.total_squared_weight) * per_query);

        metrics_if_active[key_part].add(random_moment, activity.value_variance * scale * scale);
        metrics_if_active[value_part].add(output_metric);
        mean_squared_weight += activity.total_squared_weight * per_query / static_cast<double>(n_query_heads);
    }

    for (size_t part = 0; part < metrics.size(); ++part) {
        metrics[part].add(metrics_if_active[part], static_cast<float>(kMinActivity * mean_squared_weight));
    }
    record_sink_effects(layer, effect_by_key);
    return metrics;
}

Matrix AttentionReader::query_moment_at_random(const Matrix &queries, size_t n_prefix,
                                               const codec::Heads &heads) const {
    std::mt19937 random(n_texts_read_);
    Matrix rotated(kSampledPairs, queries.n_columns);
    for (size_t pair = 0; pair < kSampledPairs; ++pair) {
        size_t distance_limit = pair % kDistantPairPeriod == 0 ? kMaxDistance : n_prefix;
        if (has_window()) {
            distance_limit = std::min(distance_limit, window_);
        }
        const size_t distance = random() % distance_limit;
        const size_t query = pair % queries.n_rows;

        // This moves the query from its own position to `distance`, where it faces a key at position 0.
        std::copy_n(queries[query], queries.n_columns, rotated[pair]);
        rope_.undo(heads, n_prefix + query, rotated[pair]);
        inverse_rope_.undo(heads, distance, rotated[pair]);
    }
    return second_moment(rotated);
}

Matrix AttentionReader::query_moment_by_effect(const Matrix &queries, const Matrix &effects, double total_effect,
                                               const codec::Heads &heads) const {
    // This is systematic sampling: pair i is where the cumulative effect passes (i + 1/2) / kSampledPairs of the total.
    Matrix rotated(kSampledPairs, queries.n_columns);
    size_t pair = 0;
    double cumulative_effect = 0;
    for (size_t query = 0; query < effects.n_rows; ++query) {
        for (size_t key = 0; key < effects.n_columns; ++key) {
            cumulative_effect += effects[query][key];
            while (pair < kSampledPairs &&
                   cumulative_effect * kSampledPairs > total_effect * (static_cast<double>(pair) + 0.5)) {
                std::copy_n(queries[query], queries.n_columns, rotated[pair]);
                rope_.undo(heads, key, rotated[pair]);
                ++pair;
            }
        }
    }
    return second_moment(rotated);
}

void AttentionReader::record_sink_effects(size_t layer, const std::vector<double> &effect_by_key) {
    constexpr double kMinTotal = 1e-30; // A layer with no effect must not divide by zero.
    const double total = std::accumulate(effect_by_key.begin() + kSinkTokens, effect_by_key.end(), kMinTotal);
    const double mean_effect = total / static_cast<double>(effect_by_key.size());
    for (size_t key = 0; key < kSinkTokens; ++key) {
        sink_effects_[layer][key] += effect_by_key[key] / mean_effect;
    }
}

uint32_t AttentionReader::count_sinks() const {
    // An exact token takes the bytes of 20 coded ones, and pays for them when it has the effect of about this many.
    constexpr double kMinSinkEffect = 30;
    const double threshold = kMinSinkEffect * static_cast<double>(sink_effects_.size() * n_texts_read_);

    uint32_t n_sinks = 1; // The first token is always a sink.
    for (uint32_t key = 1; key < kSinkTokens; ++key) {
        double effect = 0;
        for (const auto &layer_effects : sink_effects_) {
            effect += layer_effects[key];
        }
        if (effect > threshold) {
            n_sinks = key + 1;
        }
    }
    return n_sinks;
}

} // namespace kvseq::calibrate
