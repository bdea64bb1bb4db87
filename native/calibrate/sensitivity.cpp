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

Sensitivity measure_sensitivity(const LlamaModel &model, const llama_context_params &params, AttentionReader &reader,
                                size_t n_values, const std::vector<Document> &documents, Progress &progress) {
    QueryTap tap;
    const LlamaContext runner(model, tap.params_for(params));
    Sensitivity result;
    bool is_first = true; // whether the cache's first layer is the model's
    std::vector<float> spreads(documents[0].kv.shape.n_layers());
    for (const Document &document : documents) {
        const size_t n_prefix = document.kv.n_tokens;
        runner.clear();
        if (!set_state(runner.get(), 0, document.state->view())) {
            fail(KVSEQ_ERR_LLAMA, "llama.cpp refused a state", take_logged_error());
        }
        document.state->release();
        auto tapped = tap.evaluate(runner, with_tail(document.tokens, n_prefix), n_prefix);
        const bool windowed = reader.has_window(), has_values = document.kv.shape.has_values();
        const Buffer<uint8_t> continued = windowed ? copy_every_cell(runner.get()) : copy_state(runner.get(), 0);
        const state::Kv kv =
            windowed ? window_of(continued.view(), has_values).value() : kv_of(continued.view(), has_values);
        if (kv.begin != 0) {
            fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: llama.cpp drops the cells behind its window");
        }
        const Metrics metrics = reader.read(kv, n_prefix, tapped);
        for (size_t layer = 0; layer < metrics.size(); ++layer) {
            spreads[layer] += tapped[layer].spread;
            for (size_t part = 0; !result.metrics.empty() && part < metrics[layer].size(); ++part) {
                result.metrics[layer][part].add(metrics[layer][part]);
            }
        }
        is_first = tapped[0].index == 0;
        if (result.metrics.empty()) {
            result.metrics = metrics;
        }
        progress.advance(kWeighingCost);
    }

    for (size_t layer = 0; layer < spreads.size(); ++layer) {
        for (Matrix &metric : result.metrics[layer]) {
            metric.scale(kUnit * static_cast<float>(n_values) * (layer == 0 && is_first ? kFirstLayerBonus : 1) /
                         spreads[layer]);
        }
    }
    result.n_sinks = reader.count_sinks();
    return result;
}

Bytes Sensitivity::write() const {
    Writer out;
    out.put(n_sinks);
    for (const auto &layer : metrics) {
        for (const Matrix &metric : layer) {
            out.raw(metric.values);
        }
    }
    return std::move(out.bytes);
}

Sensitivity Sensitivity::read(View bytes, const codec::Geometry &geometry) {
    Reader in(bytes);
    Sensitivity result{{}, in.get<uint32_t>()};
    for (const codec::Heads &heads : geometry.layers) {
        auto &layer = result.metrics.emplace_back();
        for (size_t part = 0; part < heads.n_parts(); ++part) {
            const size_t size = heads.part_size(part);
            layer.emplace_back(size, size).values = in.array<float>(size * size);
        }
    }
    return result;
}

} // namespace kvseq::calibrate
