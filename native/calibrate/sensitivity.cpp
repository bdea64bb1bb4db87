#include "calibrate/sensitivity.h"

namespace kvseq::calibrate {
namespace {

// The first layer's errors repeat wherever a token does, and add up; and precision there is paid for only
// once for each distinct token, which makes it cheap.
constexpr float kFirstLayerBonus = 6;
// Times the values in a token: the factor at which a step of 1 comes near the `high` level.
constexpr float kUnit = 16;

} // namespace

Matrix basis_of(Matrix metric) {
    metric.add_to_diagonal(0.02F * metric.mean_diagonal() + 1e-20F);
    return unit_basis(metric);
}

Sensitivity measure_sensitivity(const host::Model &model, const llama_context_params &params, AttentionReader &reader,
                                const codec::Geometry &geometry, const std::vector<Document> &documents,
                                Progress &progress) {
    QueryTap tap;
    const host::Runner runner(model, tap.params_for(params));
    Sensitivity result;
    std::vector<float> spreads(geometry.n_layers);
    for (const Document &document : documents) {
        const size_t n_prefix = kv_of(document.state->view()).n_tokens;
        if (!host::set_state(runner.get(), 0, document.state->view())) {
            fail(KVSEQ_ERR_LLAMA, "llama.cpp refused a state", host::llama_complaint());
        }
        document.state->release();
        const auto layers = tap.evaluate(runner, with_tail(document.tokens, n_prefix), n_prefix);
        const Buffer<uint8_t> continued = host::copy_state(runner.get(), 0);
        const Metrics metrics = reader.read(kv_of(continued.view()), n_prefix, layers);
        for (size_t layer = 0; layer < metrics.size(); ++layer) {
            spreads[layer] += layers[layer].spread;
            for (size_t part = 0; !result.metrics.empty() && part < metrics[layer].size(); ++part) {
                result.metrics[layer][part].add(metrics[layer][part]);
            }
        }
        if (result.metrics.empty()) {
            result.metrics = metrics;
        }
        progress.advance(kWeighingCost);
    }

    const auto n_values =
        static_cast<float>(geometry.n_layers * geometry.n_heads * (geometry.head_k + geometry.head_v));
    for (size_t layer = 0; layer < spreads.size(); ++layer) {
        for (Matrix &metric : result.metrics[layer]) {
            metric.scale(kUnit * n_values * (layer == 0 ? kFirstLayerBonus : 1) / spreads[layer]);
        }
    }
    result.n_exact = reader.count_sinks();
    return result;
}

Bytes Sensitivity::write() const {
    Writer out;
    out.put(n_exact);
    for (const auto &layer : metrics) {
        for (const Matrix &metric : layer) {
            out.raw(metric.values);
        }
    }
    return std::move(out.bytes);
}

Sensitivity Sensitivity::read(View bytes, const codec::Geometry &geometry) {
    Reader in(bytes);
    Sensitivity result{Metrics(geometry.n_layers), in.get<uint32_t>()};
    for (auto &layer : result.metrics) {
        for (size_t part = 0; part < size_t{2} * geometry.n_heads; ++part) {
            const size_t size = part < geometry.n_heads ? geometry.head_k : geometry.head_v;
            layer.emplace_back(size, size).values = in.array<float>(size * size);
        }
    }
    return result;
}

} // namespace kvseq::calibrate
