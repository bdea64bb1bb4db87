#include "calibrate/common/sensitivity.h"

#include "calibrate/algebra/softmax.h"
#include "codec/common/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

namespace kvseq::calibrate {
namespace {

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

    // These save and restore a meter that has had a gradient added.
    void write(Writer &out) const {
        for (const Matrix &sum : sums_) {
            out.raw(sum.values);
        }
        out.raw(energies_);
        out.raw(costs_.values);
    }
    void read(Reader &in) {
        for (Matrix &sum : sums_) {
            sum.values = in.array<float>(sum.values.size());
        }
        energies_ = in.array<double>(energies_.size());
        costs_.values = in.array<float>(costs_.values.size());
        has_sums_ = true;
    }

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

// All that the tails so far have shown.
struct Tally {
    uint64_t n_tails = 0;
    double q5_kl = 0;
    std::vector<LayerMeter> meters;

    Bytes write() const {
        Writer out;
        out.put(n_tails);
        out.put(q5_kl);
        for (const LayerMeter &meter : meters) {
            meter.write(out);
        }
        return std::move(out.bytes);
    }
    void read(View bytes) {
        Reader in(bytes);
        n_tails = in.get<uint64_t>();
        q5_kl = in.get<double>();
        for (LayerMeter &meter : meters) {
            meter.read(in);
        }
    }
};

// Turns the gradients of some keys as if their queries had been further ahead.
void move_keys_back(const codec::Rope &rope, const codec::Slice &layer, Matrix &gradient, std::mt19937 &random) {
    const size_t n_prefix = gradient.n_rows;
    for (size_t position = 0; position + kRecentTokens < n_prefix; position += kDistantKeyPeriod) {
        rope.apply(layer, random() % (kMaxDistance - n_prefix), /*count=*/1, gradient.rows().at(position));
    }
}

} // namespace

// The Fisher information of a softmax with respect to its logits is diag(p) - p p^T. That is the covariance of
// r - p * sum(r), where r is sqrt(p) with random signs. Unlike the gradient for a sampled token, this covers every
// token in each sample.
Matrix sample_logit_gradient(const std::vector<const float *> &logits, size_t n_vocabulary, uint32_t seed, Pool &pool) {
    const size_t n_tokens = logits.size();
    Matrix gradient(n_tokens, n_vocabulary);
    pool.each(n_tokens, [&](size_t token) {
        std::minstd_rand random(static_cast<uint32_t>(checksum(join(seed, " ", token))));
        std::vector<float> probabilities(logits[token], logits[token] + n_vocabulary);
        clamped_softmax(probabilities.data(), n_vocabulary);
        float sum = 0;
        for (size_t i = 0; i < n_vocabulary; ++i) {
            const float sign = random() > std::minstd_rand::max() / 2 ? 1 : -1;
            gradient[token][i] = sign * std::sqrt(probabilities[i]);
            sum += gradient[token][i];
        }
        for (size_t i = 0; i < n_vocabulary; ++i) {
            gradient[token][i] -= probabilities[i] * sum;
        }
    });
    return gradient;
}

uint64_t activation_bytes(uint64_t n_stream_values) {
    // A backward pass keeps about this many of each layer's activations for each channel of the residual stream.
    constexpr uint64_t kActivationsPerChannel = 14;
    return kActivationsPerChannel * n_stream_values * kTailTokens * sizeof(float);
}

Sensitivity measure_sensitivity(const SensitivityJob &job, const GradientSampler &sample, const Workspace &workspace,
                                Pool &pool, Progress &progress) {
    const size_t n_documents = job.documents.size();
    const size_t n_prefix = job.documents[0].kv.n_tokens;
    const codec::Rope rope(job.geometry.frequencies, 0, kMaxDistance, pool);
    Sensitivity sensitivity;
    sensitivity.first_visible = job.window != 0 && job.window < n_prefix ? n_prefix - job.window : 0;
    Tally tally;
    for (size_t layer = 0; layer < job.geometry.layers.size(); ++layer) {
        tally.meters.emplace_back(job.geometry.whole(layer), n_documents, n_prefix, sensitivity.first_visible, pool);
    }
    const std::string name = job.window != 0 ? "window-sums" : "sums";
    if (const std::optional<Bytes> kept = workspace.find(name)) {
        tally.read(*kept);
        progress.skip(kGradientCost * static_cast<double>(tally.n_tails));
    }

    // With this factor, squared gradients add up to the mean KL over a tail, and then over a document's tails.
    const auto to_mean_kl = static_cast<float>(1 / std::sqrt(static_cast<double>(2 * kTailTokens * job.n_tails)));
    while (tally.n_tails < job.n_tails * n_documents) {
        const size_t i = tally.n_tails % n_documents;
        const Document &document = job.documents[i];
        std::mt19937 random(checksum(document.tokens) + tally.n_tails / n_documents);
        const Tokens tokens = make_tail(document.tokens, n_prefix, random);
        sample(document, tokens, random(), [&](size_t layer, Matrix gradient) {
            const codec::Slice slice = job.geometry.whole(layer);
            gradient.scale(to_mean_kl);
            rope.undo(slice, 0, n_prefix, gradient.rows());
            if (job.window == 0) {
                move_keys_back(rope, slice, gradient, random);
            }
            Matrix vectors(n_prefix, slice.width());
            codec::read_values(document.kv, slice, 0, n_prefix, vectors.rows());
            tally.q5_kl += tally.meters[layer].add(i, gradient, vectors) / static_cast<double>(n_documents);
        });
        document.state->release();
        ++tally.n_tails;
        workspace.put(name, tally.write());
        progress.advance(kGradientCost);
    }
    sensitivity.q5_kl = tally.q5_kl;
    for (const LayerMeter &meter : tally.meters) {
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

} // namespace kvseq::calibrate
