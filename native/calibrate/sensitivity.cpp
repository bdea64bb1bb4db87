#include "calibrate/sensitivity.h"

#include "calibrate/trial.h"
#include "codec/common/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

namespace kvseq::calibrate {
namespace {

// Each document is continued this many times.
constexpr size_t kTailsPerDocument = 2;
// A backward pass costs about this many forward ones.
constexpr double kBackwardCost = 2;

// A tail is the document's next tokens, and then short quotations from all over the prefix. The start of a quotation is
// where a model leans hardest on tokens that are far behind.
constexpr size_t kQuotations = 5;
constexpr size_t kQuotationTokens = 32;

// RoPE turns a query further against a key that is further behind. One key in this many is taken to be up to
// kMaxDistance behind, so that the metrics hold for contexts longer than the documents.
constexpr size_t kDistantKeyPeriod = 3;
constexpr size_t kMaxDistance = 8192;

// A ridge limits the error in directions, and in heads, that the sample happened not to use.
constexpr float kHeadRidge = 0.1F;   // relative to the head's mean
constexpr float kLayerRidge = 0.01F; // relative to what losing a head costs, in the mean over its layer

// q5_0's squared error, relative to a value's mean square.
constexpr double kQ5RelativeError = 0.0017;

Tokens make_tail(const Tokens &text, size_t n_prefix, std::mt19937 &random) {
    const int32_t *next = &text[n_prefix];
    Tokens tail(next, next + kTailTokens - kQuotations * kQuotationTokens);
    for (size_t i = 0; i < kQuotations; ++i) {
        const size_t n_starts = n_prefix - kRecentTokens - codec::kSinkTokens;
        const int32_t *quotation = &text[codec::kSinkTokens + random() % n_starts];
        tail.insert(tail.end(), quotation, quotation + kQuotationTokens);
    }
    return tail;
}

// Adds up one layer's gradients.
class LayerMeter {
  public:
    LayerMeter(const codec::Slice &layer, size_t n_documents, size_t n_prefix, size_t first_visible, Pool &pool)
        : layer_(layer), first_(std::max(first_visible, codec::kSinkTokens)), pool_(pool), energies_(layer.n_parts()),
          costs_(n_documents, n_prefix) {
        for (size_t part = 0; part < layer.n_parts(); ++part) {
            sums_.emplace_back(layer.part_size(part), layer.part_size(part));
        }
    }

    // Both matrices have a row for each position, and `gradient` has RoPE undone. Returns q5_0's share of the KL.
    double add(size_t document, const Matrix &gradient, const Matrix &vectors) {
        std::vector<Matrix> parts;
        double q5_kl = 0;
        for (size_t part = 0; part < layer_.n_parts(); ++part) {
            parts.push_back(gradient.column_range(layer_.part_offset(part), layer_.part_size(part)));
            q5_kl += weigh_values(part, parts.back(), vectors);
        }

        // The costs need a metric, and the metric's weights need costs. So the first gradient starts with equal ones.
        const bool is_first = !has_sums_;
        if (is_first) {
            add_to_sums(parts, std::vector<float>(gradient.n_rows, 1));
        }
        const std::vector<float> costs = costs_under(metrics(), parts);
        if (is_first) {
            for (Matrix &sum : sums_) {
                sum.scale(0);
            }
        }
        add_to_sums(parts, weights_for(costs));
        for (size_t position = 0; position < costs.size(); ++position) {
            costs_[document][position] += costs[position];
        }
        return q5_kl;
    }

    LayerSensitivity result() const { return {metrics(), costs_}; }

  private:
    // Notes the mean square of a head's values, and returns the KL if q5_0 rounded them.
    double weigh_values(size_t part, const Matrix &gradient, const Matrix &vectors) {
        const size_t size = layer_.part_size(part);
        double q5_kl = 0;
        for (size_t position = 0; position < gradient.n_rows; ++position) {
            const float *values = vectors[position] + layer_.part_offset(part);
            const double mean_square = dot(values, values, size) / static_cast<float>(size);
            q5_kl += kQ5RelativeError * mean_square * dot(gradient[position], gradient[position], size);
            energies_[part] += position >= first_ ? mean_square : 0;
        }
        return q5_kl;
    }

    // A token that costs much will get a fine step, and so the metric is for the others as much as for it. The weights
    // allow for that, which also keeps a few large gradients from deciding the metric.
    std::vector<float> weights_for(const std::vector<float> &costs) const {
        const size_t n_far = end_of_far(first_, costs.size()) - first_;
        const float mean = std::accumulate(&costs[first_], &costs[first_ + n_far], 1e-30F) / static_cast<float>(n_far);
        std::vector<float> weights(costs.size());
        for (size_t position = first_; position < costs.size(); ++position) {
            weights[position] = 1 / (1 + costs[position] / mean);
        }
        return weights;
    }

    void add_to_sums(const std::vector<Matrix> &parts, const std::vector<float> &weights) {
        pool_.each(parts.size(), [&](size_t part) {
            const Matrix weighted = weigh_rows(parts[part], weights).row_range(first_, weights.size() - first_);
            sums_[part].add(transposed_product(weighted, weighted));
        });
        has_sums_ = true;
    }

    std::vector<float> costs_under(const std::vector<Matrix> &metrics, const std::vector<Matrix> &parts) const {
        std::vector<Matrix> whitened(parts.size());
        pool_.each(parts.size(),
                   [&](size_t part) { whitened[part] = product(parts[part], whitening_basis(metrics[part])); });
        std::vector<float> costs(costs_.n_columns);
        for (const Matrix &gradient : whitened) {
            for (size_t position = 0; position < costs.size(); ++position) {
                costs[position] += dot(gradient[position], gradient[position], gradient.n_columns);
            }
        }
        return costs;
    }

    // Returns the sums so far, with their ridges, scaled so that the determinants multiply to 1.
    std::vector<Matrix> metrics() const {
        constexpr double kTiny = 1e-20; // for a layer that nothing depends on, or a head of zeros
        // What it costs to lose a head altogether, in the mean over the layer.
        double mean_loss = kTiny;
        for (size_t part = 0; part < sums_.size(); ++part) {
            mean_loss += sums_[part].mean_diagonal() * energies_[part] / static_cast<double>(sums_.size());
        }
        std::vector<Matrix> metrics = sums_;
        std::vector<double> log_determinants(metrics.size());
        pool_.each(metrics.size(), [&](size_t part) {
            const double layer_ridge = kLayerRidge * mean_loss / (energies_[part] + kTiny);
            metrics[part].add_to_diagonal(kHeadRidge * sums_[part].mean_diagonal() + static_cast<float>(layer_ridge));
            log_determinants[part] = log_determinant(metrics[part]);
        });
        const double log_product = std::accumulate(log_determinants.begin(), log_determinants.end(), 0.0);
        for (Matrix &metric : metrics) {
            metric.scale(static_cast<float>(std::exp(-log_product / static_cast<double>(layer_.width()))));
        }
        return metrics;
    }

    const codec::Slice layer_;
    const size_t first_; // the first position that the metrics are for
    Pool &pool_;
    std::vector<Matrix> sums_; // for each part, of g g^T times the token's weight
    bool has_sums_ = false;
    std::vector<double> energies_; // for each part, of its values
    Matrix costs_;
};

// Turns the gradients of some keys as if their queries had been further ahead.
void move_keys_back(const codec::Rope &rope, const codec::Slice &layer, Matrix &gradient, std::mt19937 &random) {
    const size_t n_prefix = gradient.n_rows;
    for (size_t position = 0; position + kRecentTokens < n_prefix; position += kDistantKeyPeriod) {
        rope.apply(layer, random() % (kMaxDistance - n_prefix), /*count=*/1, gradient.rows().at(position));
    }
}

} // namespace

double sensitivity_cost() { return kTailsPerDocument * (1 + kBackwardCost) * kTailCost * kTailTokens; }

Sensitivity measure_sensitivity(FisherSampler &sampler, const codec::Geometry &geometry, size_t window,
                                const std::vector<Document> &documents, Pool &pool, Progress &progress) {
    const size_t n_prefix = documents[0].kv.n_tokens;
    const codec::Rope rope(geometry.frequencies, 0, kMaxDistance, pool);
    Sensitivity sensitivity;
    sensitivity.first_visible = window != 0 && window < n_prefix ? n_prefix - window : 0;
    std::vector<LayerMeter> meters;
    for (size_t layer = 0; layer < geometry.layers.size(); ++layer) {
        meters.emplace_back(geometry.whole(layer), documents.size(), n_prefix, sensitivity.first_visible, pool);
    }

    // With this factor, squared gradients add up to the mean KL over a tail, and then over a document's tails.
    const auto to_mean_kl = static_cast<float>(1 / std::sqrt(2.0 * kTailTokens * kTailsPerDocument));
    for (size_t tail = 0; tail < kTailsPerDocument; ++tail) {
        for (size_t i = 0; i < documents.size(); ++i) {
            const Document &document = documents[i];
            std::mt19937 random(checksum(document.tokens) + tail);
            const Tokens tokens = make_tail(document.tokens, n_prefix, random);
            sampler.sample(document, tokens, random(), [&](size_t layer, Matrix gradient) {
                const codec::Slice slice = geometry.whole(layer);
                gradient.scale(to_mean_kl);
                rope.undo(slice, 0, n_prefix, gradient.rows());
                if (window == 0) {
                    move_keys_back(rope, slice, gradient, random);
                }
                Matrix vectors(n_prefix, slice.width());
                codec::read_values(document.kv, slice, 0, n_prefix, vectors.rows());
                sensitivity.q5_kl += meters[layer].add(i, gradient, vectors) / static_cast<double>(documents.size());
            });
            document.state->release();
            progress.advance(sensitivity_cost() / kTailsPerDocument);
        }
    }
    for (const LayerMeter &meter : meters) {
        sensitivity.layers.push_back(meter.result());
    }
    return sensitivity;
}

uint32_t Sensitivity::count_sinks() const {
    // An exact token takes the bytes of 20 coded ones, and pays for them when it costs about as much as this many.
    constexpr double kMinSinkCost = 30;
    std::array<double, codec::kSinkTokens> relative_costs{};
    for (const LayerSensitivity &layer : layers) {
        const Matrix &costs = layer.costs;
        const float of_others = costs.column_range(codec::kSinkTokens, costs.n_columns - codec::kSinkTokens).mean();
        for (size_t position = 0; position < codec::kSinkTokens; ++position) {
            const float of_position = costs.column_range(position, 1).mean();
            relative_costs[position] += of_position / of_others / static_cast<double>(layers.size());
        }
    }
    uint32_t n_sinks = 1; // The first token is always a sink.
    for (uint32_t position = 1; position < codec::kSinkTokens; ++position) {
        if (relative_costs[position] > kMinSinkCost) {
            n_sinks = position + 1;
        }
    }
    return n_sinks;
}

Bytes Sensitivity::write() const {
    Writer out;
    out.put(first_visible);
    out.put(q5_kl);
    out.varint(layers[0].costs.n_rows);
    out.varint(layers[0].costs.n_columns);
    for (const LayerSensitivity &layer : layers) {
        for (const Matrix &metric : layer.metrics) {
            out.raw(metric.values);
        }
        out.raw(layer.costs.values);
    }
    return std::move(out.bytes);
}

Sensitivity Sensitivity::read(View bytes, const codec::Geometry &geometry) {
    Reader in(bytes);
    const auto read_matrix = [&](size_t n_rows, size_t n_columns) {
        Matrix matrix(n_rows, n_columns);
        matrix.values = in.array<float>(n_rows * n_columns);
        return matrix;
    };
    Sensitivity sensitivity;
    sensitivity.first_visible = in.get<uint32_t>();
    sensitivity.q5_kl = in.get<double>();
    const size_t n_documents = in.varint();
    const size_t n_prefix = in.varint();
    for (const codec::Heads &heads : geometry.layers) {
        LayerSensitivity &layer = sensitivity.layers.emplace_back();
        for (size_t part = 0; part < heads.n_parts(); ++part) {
            layer.metrics.push_back(read_matrix(heads.part_size(part), heads.part_size(part)));
        }
        layer.costs = read_matrix(n_documents, n_prefix);
    }
    return sensitivity;
}

} // namespace kvseq::calibrate
