#include "calibrate/sensitivity.h"

#include "calibrate/query_tap.h"

namespace kvseq::calibrate {
namespace {

// The first layer's metrics are multiplied by this. Its errors repeat wherever a token does, so they add up. Precision
// is also cheap there, since it is paid for only once for each distinct token.
constexpr float kFirstLayerFactor = 6;

// The metrics are multiplied by this for each value of a token, which brings a step of 1 near the `high` level.
constexpr float kMetricScalePerValue = 16;

// What one document shows of each of the cache's layers.
struct Observation {
    Metrics metrics;
    std::vector<float> residual_variances;
    bool has_first_model_layer = false; // whether the cache's first layer is the model's

    void add(const Observation &other) {
        for (size_t layer = 0; layer < metrics.size(); ++layer) {
            residual_variances[layer] += other.residual_variances[layer];
            for (size_t part = 0; part < metrics[layer].size(); ++part) {
                metrics[layer][part].add(other.metrics[layer][part]);
            }
        }
    }
};

// Restores the document's prefix, evaluates the tail, and computes the metrics from the tail's queries.
Observation observe(const Document &document, const LlamaContext &context, QueryTap &tap, AttentionReader &reader) {
    const size_t n_prefix = document.kv.n_tokens;
    context.clear();
    restore_state(context, document.state->view());
    document.state->release();
    std::vector<LayerQueries> all_queries = tap.evaluate(context, with_tail(document.tokens, n_prefix), n_prefix);

    const bool has_values = document.kv.shape.has_values();
    const Buffer<uint8_t> state = reader.has_window() ? copy_every_cell(context.get()) : copy_state(context.get(), 0);
    const state::Kv kv = reader.has_window() ? parse_window_kv(state.view(), has_values).value()
                                             : parse_attention_kv(state.view(), has_values);
    if (kv.begin != 0) {
        fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: llama.cpp drops the cells behind its window");
    }

    const std::vector<LayerQueries> queries = reader.match_layers(kv, n_prefix, std::move(all_queries));
    Observation observation;
    observation.metrics = reader.read(kv, n_prefix, queries);
    for (const LayerQueries &layer : queries) {
        observation.residual_variances.push_back(layer.residual_variance);
    }
    observation.has_first_model_layer = queries[0].model_layer == 0;
    return observation;
}

} // namespace

Sensitivity measure_sensitivity(const LlamaModel &model, const llama_context_params &params, AttentionReader &reader,
                                size_t n_values, const std::vector<Document> &documents, Progress &progress) {
    QueryTap tap;
    const LlamaContext context(model, tap.params_for(params));
    Observation total;
    for (const Document &document : documents) {
        Observation observation = observe(document, context, tap, reader);
        if (total.metrics.empty()) {
            total = std::move(observation);
        } else {
            total.add(observation);
        }
        progress.advance(kSensitivityCost);
    }

    // The metrics and the variances are both sums over the documents, so their ratio is a ratio of means.
    for (size_t layer = 0; layer < total.metrics.size(); ++layer) {
        float factor = kMetricScalePerValue * static_cast<float>(n_values);
        if (layer == 0 && total.has_first_model_layer) {
            factor *= kFirstLayerFactor;
        }
        for (Matrix &metric : total.metrics[layer]) {
            metric.scale(factor / total.residual_variances[layer]);
        }
    }
    return {std::move(total.metrics), reader.count_sinks()};
}

Matrix regularized_whitening_basis(Matrix metric) {
    // The ridge limits the error along directions that the sample happened not to use.
    constexpr float kRelativeRidge = 0.02F;
    constexpr float kMinRidge = 1e-20F; // for a metric of zeros
    metric.add_to_diagonal(kRelativeRidge * metric.mean_diagonal() + kMinRidge);
    return whitening_basis(metric);
}

Bytes Sensitivity::write() const {
    Writer out;
    out.put(n_sinks);
    for (const std::vector<Matrix> &layer : metrics) {
        for (const Matrix &metric : layer) {
            out.raw(metric.values);
        }
    }
    return std::move(out.bytes);
}

Sensitivity Sensitivity::read(View bytes, const codec::Geometry &geometry) {
    Reader in(bytes);
    Sensitivity sensitivity;
    sensitivity.n_sinks = in.get<uint32_t>();
    for (const codec::Heads &heads : geometry.layers) {
        std::vector<Matrix> &layer = sensitivity.metrics.emplace_back();
        for (size_t part = 0; part < heads.n_parts(); ++part) {
            const size_t size = heads.part_size(part);
            Matrix &metric = layer.emplace_back(size, size);
            metric.values = in.array<float>(size * size);
        }
    }
    return sensitivity;
}

} // namespace kvseq::calibrate
