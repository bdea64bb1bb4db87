#include "calibrate/automatic/transformer.h"

#include "calibrate/algebra/attention_head.h"
#include "codec/common/rope.h"

#include <cmath>

namespace kvseq::calibrate {
namespace {

using Block = DenseModel::Block;
using Linear = DenseModel::Linear;

// RMS norm. It applies to each run of as many values as it has gains: a row, or one head of it. No gains mean no norm.
struct Norm {
    const std::vector<float> &gains;
    float epsilon;

    float inverse_rms(const float *values) const {
        return 1 / std::sqrt(dot(values, values, gains.size()) / static_cast<float>(gains.size()) + epsilon);
    }

    Matrix apply(Matrix input) const {
        for (size_t first = 0; !gains.empty() && first < input.values.size(); first += gains.size()) {
            float *values = &input.values[first];
            const float scale = inverse_rms(values);
            for (size_t c = 0; c < gains.size(); ++c) {
                values[c] *= scale * gains[c];
            }
        }
        return input;
    }

    // Turns the output's gradient into the input's.
    Matrix differentiate(const Matrix &input, Matrix gradient) const {
        for (size_t first = 0; !gains.empty() && first < input.values.size(); first += gains.size()) {
            const float *values = &input.values[first];
            float *slopes = &gradient.values[first];
            const float scale = inverse_rms(values);
            for (size_t c = 0; c < gains.size(); ++c) {
                slopes[c] *= scale * gains[c];
            }
            const float along = scale * scale * dot(values, slopes, gains.size()) / static_cast<float>(gains.size());
            for (size_t c = 0; c < gains.size(); ++c) {
                slopes[c] -= along * values[c];
            }
        }
        return gradient;
    }
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// The tail's tokens see the whole prefix, and each other causally.
Matrix causal_mask(size_t n_prefix, size_t n_tail) {
    Matrix mask(n_tail, round_up(n_prefix + n_tail, kColumnMultiple));
    for (size_t query = 0; query < n_tail; ++query) {
        std::fill(mask[query] + n_prefix + query + 1, mask[query] + mask.n_columns, -INFINITY);
    }
    return mask;
}

std::vector<const float *> row_pointers(const Matrix &matrix) {
    std::vector<const float *> rows;
    for (size_t row = 0; row < matrix.n_rows; ++row) {
        rows.push_back(matrix[row]);
    }
    return rows;
}

class OwnTailModel final : public TailModel {
  public:
    explicit OwnTailModel(const Transformer &transformer) : transformer_(transformer) {}

    size_t vocabulary_size() const override { return transformer_.model().head.n_outputs; }
    bool has_noise_floor() const override { return false; }
    void load(View state) override { kv_ = parse_attention_kv(state, /*has_values=*/true); }

    std::vector<const float *> evaluate(const Tokens &tokens, size_t n_prefix) override {
        logits_ = transformer_.logits(kv_, n_prefix, Tokens(tokens.data() + n_prefix, tokens.data() + tokens.size()));
        return row_pointers(logits_);
    }

  private:
    const Transformer &transformer_;
    state::Kv kv_;
    Matrix logits_;
};

} // namespace

// What one layer computes for the tail, as far as its derivative needs it.
struct Transformer::Activations {
    Matrix input;           // the residual stream
    Matrix queries;         // as projected
    Matrix keys;            // likewise
    Matrix rotated_queries; // after their norm and RoPE
    Matrix cached;          // each token's K and then its V, as a cache would hold them
    Matrix middle;          // the stream between attention and the feed-forward network
    Matrix gate;
    Matrix up;
};

// The layers, for one tail.
class Transformer::Pass {
  public:
    Pass(const Transformer &transformer, const state::Kv &kv, size_t n_prefix, const Tokens &tail)
        : model_(transformer.model_), geometry_(transformer.geometry_), pool_(transformer.pool_), kv_(kv),
          n_prefix_(n_prefix), n_tail_(tail.size()), rope_(geometry_.frequencies, n_prefix, n_tail_, pool_),
          mask_(causal_mask(n_prefix, n_tail_)), stream_(model_.weights.read_rows(DenseModel::kEmbeddings, tail)) {}

    // Takes the stream through a layer. Layers must come in order.
    Activations forward(size_t layer) {
        const Block &block = model_.blocks[layer];
        Activations made;
        made.input = stream_;
        const Matrix normed = norm(block.attention_norm).apply(stream_);
        made.queries = apply(block.query, normed);
        made.keys = apply(block.key, normed);
        made.rotated_queries = rotate(layer, norm(block.query_norm).apply(made.queries));
        made.cached = side_by_side(rotate(layer, norm(block.key_norm).apply(made.keys)), apply(block.value, normed));
        stream_.add(apply(block.output, attention(layer, made)));

        made.middle = stream_;
        const Matrix ffn_input = norm(block.ffn_norm).apply(stream_);
        made.gate = apply(block.gate, ffn_input);
        made.up = apply(block.up, ffn_input);
        Matrix hidden = made.up;
        pool_.each(n_tail_, [&](size_t token) {
            for (size_t c = 0; c < hidden.n_columns; ++c) {
                hidden[token][c] *= made.gate[token][c] * sigmoid(made.gate[token][c]);
            }
        });
        stream_.add(apply(block.down, hidden));
        return made;
    }

    // These two come after the last layer. The second starts the backward pass.
    Matrix logits() const { return apply(model_.head, norm(model_.final_norm).apply(stream_)); }
    void differentiate_logits(const Matrix &gradient) {
        stream_ = norm(model_.final_norm).differentiate(stream_, differentiate(model_.head, gradient));
    }

    // Takes the stream's gradient back through a layer, the last first. Returns the gradient of the prefix's KV there.
    Matrix backward(size_t layer, const Activations &made) {
        const Block &block = model_.blocks[layer];
        differentiate_ffn(block, made);

        Matrix of_queries(n_tail_, made.queries.n_columns);
        const Matrix of_cache = differentiate_attention(layer, made, differentiate(block.output, stream_), of_queries);
        const Matrix of_tail = of_cache.row_range(n_prefix_, n_tail_);
        const Matrix of_keys = rotate_back(layer, of_tail.column_range(0, block.key.n_outputs));
        of_queries = rotate_back(layer, std::move(of_queries));

        Matrix of_normed = differentiate(block.value, of_tail.column_range(block.key.n_outputs, block.value.n_outputs));
        of_normed.add(differentiate(block.key, norm(block.key_norm).differentiate(made.keys, of_keys)));
        of_normed.add(differentiate(block.query, norm(block.query_norm).differentiate(made.queries, of_queries)));
        stream_.add(norm(block.attention_norm).differentiate(made.input, std::move(of_normed)));
        return of_cache.row_range(0, n_prefix_);
    }

  private:
    Norm norm(const std::vector<float> &gains) const { return {gains, model_.epsilon}; }

    Matrix apply(const Linear &linear, const Matrix &inputs) const {
        Matrix outputs = model_.weights.apply(inputs, linear.name, linear.first_row, linear.n_outputs, pool_);
        for (size_t token = 0; token < n_tail_; ++token) {
            for (size_t c = 0; c < linear.n_outputs; ++c) {
                outputs[token][c] = outputs[token][c] * linear.scale + (linear.bias.empty() ? 0 : linear.bias[c]);
            }
        }
        return outputs;
    }

    Matrix differentiate(const Linear &linear, const Matrix &gradient) const {
        Matrix of_inputs = model_.weights.multiply(gradient, linear.name, linear.first_row, pool_);
        for (float &value : of_inputs.values) {
            value *= linear.scale;
        }
        return of_inputs;
    }

    // Describes a matrix of queries or keys to Rope, as if it were all K heads.
    codec::Slice heads_in(size_t layer, const Matrix &matrix) const {
        codec::Slice heads = geometry_.whole(layer);
        heads.n_heads = matrix.n_columns / heads.head_k;
        heads.head_v = 0;
        return heads;
    }
    Matrix rotate(size_t layer, Matrix matrix) const {
        rope_.apply(heads_in(layer, matrix), n_prefix_, n_tail_, matrix.rows());
        return matrix;
    }
    Matrix rotate_back(size_t layer, Matrix matrix) const {
        rope_.undo(heads_in(layer, matrix), n_prefix_, n_tail_, matrix.rows());
        return matrix;
    }

    // Returns each K head and then each V head of a layer, for the prefix and the tail.
    std::vector<CachedHead> read_cache(size_t layer, const Activations &made) const {
        const codec::Slice slice = geometry_.whole(layer);
        Matrix cache(n_prefix_ + n_tail_, slice.width());
        codec::read_values(kv_, slice, 0, n_prefix_, cache.rows());
        std::copy(made.cached.values.begin(), made.cached.values.end(), cache[n_prefix_]);
        std::vector<CachedHead> parts(slice.n_parts());
        pool_.each(parts.size(), [&](size_t part) {
            parts[part] = CachedHead(cache.column_range(slice.part_offset(part), slice.part_size(part)));
        });
        return parts;
    }

    ScoreTerms score_terms(const codec::Heads &heads) const {
        const AttentionParams params{1 / std::sqrt(static_cast<float>(heads.head_k)), /*max_bias=*/0, /*softcap=*/0};
        return {params, mask_, /*mask_slope=*/1, /*sink=*/-INFINITY};
    }

    Matrix attention(size_t layer, const Activations &made) const {
        const codec::Heads &heads = geometry_.layers[layer];
        const std::vector<CachedHead> parts = read_cache(layer, made);
        const size_t n_query_heads = made.queries.n_columns / heads.head_k;
        Matrix outputs(n_tail_, n_query_heads * heads.head_v);
        pool_.each(n_query_heads, [&](size_t head) {
            const size_t kv_head = head * heads.n_heads / n_query_heads;
            const Matrix queries = made.rotated_queries.column_range(head * heads.head_k, heads.head_k);
            outputs.set_columns(head * heads.head_v,
                                attend(queries, score_terms(heads), parts[kv_head], parts[heads.n_heads + kv_head]));
        });
        return outputs;
    }

    // Sets `of_queries`, and returns the gradient of the layer's KV, for the prefix and the tail.
    Matrix differentiate_attention(size_t layer, const Activations &made, const Matrix &of_outputs,
                                   Matrix &of_queries) const {
        const codec::Heads &heads = geometry_.layers[layer];
        const std::vector<CachedHead> parts = read_cache(layer, made);
        std::vector<HeadGradients> by_head(made.queries.n_columns / heads.head_k);
        pool_.each(by_head.size(), [&](size_t head) {
            const size_t kv_head = head * heads.n_heads / by_head.size();
            by_head[head] = differentiate_head(made.rotated_queries.column_range(head * heads.head_k, heads.head_k),
                                               of_outputs.column_range(head * heads.head_v, heads.head_v),
                                               score_terms(heads), parts[kv_head], parts[heads.n_heads + kv_head]);
            of_queries.set_columns(head * heads.head_k, by_head[head].queries);
        });

        Matrix of_cache(mask_.n_columns, heads.width());
        const size_t group_size = by_head.size() / heads.n_heads;
        pool_.each(heads.n_heads, [&](size_t kv_head) {
            HeadGradients &sum = by_head[kv_head * group_size];
            for (size_t head = kv_head * group_size + 1; head < (kv_head + 1) * group_size; ++head) {
                sum.keys.add(by_head[head].keys);
                sum.values.add(by_head[head].values);
            }
            of_cache.set_columns(heads.part_offset(kv_head), sum.keys);
            of_cache.set_columns(heads.part_offset(heads.n_heads + kv_head), sum.values);
        });
        return of_cache;
    }

    void differentiate_ffn(const Block &block, const Activations &made) {
        Matrix of_up = differentiate(block.down, stream_);
        Matrix of_gate = of_up;
        pool_.each(n_tail_, [&](size_t token) {
            for (size_t c = 0; c < of_up.n_columns; ++c) {
                const float gate = made.gate[token][c];
                const float opening = sigmoid(gate);
                of_up[token][c] *= gate * opening;
                of_gate[token][c] *= made.up[token][c] * opening * (1 + gate * (1 - opening));
            }
        });
        Matrix of_input = differentiate(block.gate, of_gate);
        of_input.add(differentiate(block.up, of_up));
        stream_.add(norm(block.ffn_norm).differentiate(made.middle, std::move(of_input)));
    }

    const DenseModel &model_;
    const codec::Geometry &geometry_;
    Pool &pool_;
    const state::Kv &kv_;
    const size_t n_prefix_;
    const size_t n_tail_;
    const codec::Rope rope_;
    const Matrix mask_;
    Matrix stream_; // on the way back, its gradient
};

Matrix Transformer::logits(const state::Kv &kv, size_t n_prefix, const Tokens &tail) const {
    Pass pass(*this, kv, n_prefix, tail);
    for (size_t layer = 0; layer < model_.blocks.size(); ++layer) {
        pass.forward(layer);
    }
    return pass.logits();
}

void Transformer::sample_gradient(const state::Kv &kv, const Tokens &tail, uint32_t seed,
                                  const GradientSink &sink) const {
    Pass pass(*this, kv, kv.n_tokens, tail);
    std::vector<Activations> layers;
    for (size_t layer = 0; layer < model_.blocks.size(); ++layer) {
        layers.push_back(pass.forward(layer));
    }
    pass.differentiate_logits(sample_logit_gradient(row_pointers(pass.logits()), model_.head.n_outputs, seed, pool_));
    for (; !layers.empty(); layers.pop_back()) {
        sink(layers.size() - 1, pass.backward(layers.size() - 1, layers.back()));
    }
}

// Keys often have a large mean, which a wrong model would get right too. So the error is relative to their spread.
double Transformer::mismatch(const state::Kv &kv, size_t n_prefix, const Tokens &tail) const {
    Pass pass(*this, kv, n_prefix, tail);
    double largest = 0;
    for (size_t layer = 0; layer < model_.blocks.size(); ++layer) {
        const Matrix computed = pass.forward(layer).cached;
        Matrix stored(computed.n_rows, computed.n_columns);
        codec::read_values(kv, geometry_.whole(layer), n_prefix, tail.size(), stored.rows());
        double squared_error = 0;
        double squared_spread = 0;
        for (size_t token = 1; token < tail.size(); ++token) {
            for (size_t c = 0; c < stored.n_columns; ++c) {
                squared_error += std::pow(computed[token][c] - stored[token][c], 2);
                squared_spread += std::pow(stored[token][c] - stored[token - 1][c], 2) / 2;
            }
        }
        const double error = std::sqrt(squared_error / squared_spread);
        largest = std::isfinite(error) ? std::max(largest, error) : HUGE_VAL;
    }
    return largest;
}

std::shared_ptr<TailModel> tails_of(const Transformer &transformer) {
    return std::make_shared<OwnTailModel>(transformer);
}

} // namespace kvseq::calibrate
