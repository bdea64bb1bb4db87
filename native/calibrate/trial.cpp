#include "calibrate/trial.h"

#include "codec/common/values.h"
#include "codec/container.h"
#include "model/geometry.h"
#include "model/ggml_types.h"

#include <cmath>

namespace kvseq::calibrate {
namespace {

double log_sum_exp(const float *logits, size_t count) {
    const float top = *std::max_element(logits, logits + count);
    double sum = 0;
    for (size_t i = 0; i < count; ++i) {
        sum += std::exp(logits[i] - top);
    }
    return top + std::log(sum);
}

// The sum of -p log q, where q is the softmax of `logits`.
double cross_entropy(const float *p, const float *logits, size_t count) {
    const double shift = log_sum_exp(logits, count);
    double sum = 0;
    for (size_t i = 0; i < count; ++i) {
        sum += p[i] > 0 ? p[i] * (shift - logits[i]) : 0;
    }
    return sum;
}

void requantize(const state::Kv &kv, size_t tensor, ggml_type type) {
    const state::Converter &converter = kvseq::converter();
    const state::TensorShape &shape = kv.shape.tensors[tensor];
    const size_t width = values_per_row(shape);
    const bool rotated = (tensor < kv.shape.n_layers() ? kv.shape.hadamard_k : kv.shape.hadamard_v) != 0;
    const size_t block = rotated || width % 64 ? 0 : 64;
    if (converter.bytes_for(type, width) == 0) {
        fail(KVSEQ_ERR_MODEL, "this model's cache is ", width, " channels wide, which llama.cpp cannot quantize");
    }
    Bytes row(shape.row_bytes), rounded(converter.bytes_for(type, width));
    std::vector<float> values(width);
    for (size_t t = kv.begin; t < kv.end(); ++t) {
        kv.read(kv.all_of(tensor), t, 1, row.data(), 0);
        converter.to_floats(shape.type, row.data(), values.data(), width);
        codec::hadamard(values.data(), width, block);
        converter.from_floats(type, values.data(), rounded.data(), width);
        converter.to_floats(type, rounded.data(), values.data(), width);
        codec::hadamard(values.data(), width, block);
        converter.from_floats(shape.type, values.data(), row.data(), width);
        kv.write(kv.all_of(tensor), t, 1, row.data(), 0);
    }
}

} // namespace

void Score::add(const Score &other, double share) {
    for (double Score::*field :
         {&Score::kl, &Score::kl_quote, &Score::top1, &Score::bits, &Score::token_bits, &Score::restore_seconds}) {
        this->*field += share * other.*field;
    }
}

Tokens with_tail(const Tokens &text, size_t n_prefix) {
    Tokens tokens(text.data(), text.data() + n_prefix + kNextTokens);
    const int32_t *quoted = text.data() + n_prefix * 3 / 10;
    tokens.insert(tokens.end(), quoted, quoted + kQuoteTokens);
    return tokens;
}

void prefill(const LlamaContext &runner, const Tokens &text, size_t n_prefix, Progress &progress) {
    runner.clear();
    for (size_t at = 0; at < n_prefix; at += LlamaContext::kBatch) {
        const size_t last = std::min<size_t>(at + LlamaContext::kBatch, n_prefix);
        runner.evaluate(text, at, last, last);
        progress.advance(static_cast<double>(last - at));
    }
}

state::Kv kv_of(View state, bool has_values) {
    state::Parsed parsed = state::parse(state, has_values);
    if (!parsed.kv) {
        fail(KVSEQ_ERR_MODEL,
             "this model's state has no attention cache that kvseq can read, so it is kept losslessly and whole");
    }
    add_converter(*parsed.kv);
    return *parsed.kv;
}

std::optional<state::Kv> window_of(View state, bool has_values) {
    state::Parsed parsed = state::parse(state, has_values);
    parsed.kv = kv_of(state, has_values);
    return state::parse_window(state, parsed).kv;
}

Trial::Trial(const LlamaContext &runner, View state, const ModelFacts &facts, const Tokens &text, Pool &pool)
    : runner_(runner), pool_(pool), state_(state), facts_(facts), n_prefix_(kv_of(state, facts.has_values).n_tokens),
      n_vocabulary_(vocabulary_size(runner.get())), tokens_(with_tail(text, n_prefix_)),
      probabilities_(kTailTokens * n_vocabulary_), entropies_(kTailTokens) {
    const std::vector<const float *> logits = logits_after(state, nullptr);
    pool.each(logits.size(), [&](size_t t) {
        const auto shift = static_cast<float>(log_sum_exp(logits[t], n_vocabulary_));
        float *p = &probabilities_[t * n_vocabulary_];
        std::transform(logits[t], logits[t] + n_vocabulary_, p, [&](float logit) { return std::exp(logit - shift); });
        entropies_[t] = cross_entropy(p, logits[t], n_vocabulary_);
    });
}

std::vector<const float *> Trial::logits_after(View state, double *load_seconds) const {
    const Stopwatch loading;
    if (!set_state(runner_.get(), 0, state)) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp refused a state", take_logged_error());
    }
    if (load_seconds) {
        *load_seconds = loading.seconds();
    }
    runner_.evaluate(tokens_, n_prefix_, tokens_.size(), n_prefix_);
    std::vector<const float *> rows(tokens_.size() - n_prefix_);
    for (size_t t = 0; t < rows.size(); ++t) {
        rows[t] = libllama().llama_get_logits_ith(runner_.get(), static_cast<int32_t>(t));
    }
    return rows;
}

Score Trial::score(View changed) const {
    Score total;
    const std::vector<const float *> logits = logits_after(changed, &total.restore_seconds);
    std::vector<Score> scores(logits.size());
    pool_.each(logits.size(), [&](size_t t) {
        const float *p = &probabilities_[t * n_vocabulary_], *q = logits[t];
        scores[t].kl = cross_entropy(p, q, n_vocabulary_) - entropies_[t];
        scores[t].top1 = std::max_element(p, p + n_vocabulary_) - p == std::max_element(q, q + n_vocabulary_) - q;
    });
    for (size_t t = 0; t < scores.size(); ++t) {
        total.add(scores[t], 1.0 / static_cast<double>(scores.size()));
        total.kl_quote += t < kNextTokens ? 0 : scores[t].kl / kQuoteTokens;
    }
    return total;
}

Score Trial::score_requantized(ggml_type type) const {
    const Buffer<uint8_t> copy(state_.size);
    std::copy_n(state_.data, state_.size, copy.data());
    const state::Kv kv = kv_of(copy.view(), facts_.has_values);
    for (const auto &cache : {std::optional(kv), window_of(copy.view(), facts_.has_values)}) {
        pool_.each(cache ? cache->shape.n_layers() * (facts_.has_values ? 2 : 1) : 0,
                   [&](size_t tensor) { requantize(*cache, tensor, type); });
    }
    Score result = score(copy.view());
    result.bits = static_cast<double>(converter().bytes_for(type, 32)) / 4;
    result.token_bits = result.bits * static_cast<double>(values_per_token(kv.shape));
    result.restore_seconds = 0; // the rounding is real, but the state is still f16
    return result;
}

Buffer<uint8_t> Trial::round_trip(codec::EncodeParams encode_params, Score &score) const {
    encode_params.window_geometry = window_geometry_of(facts_);
    state::Parsed parsed = state::parse(state_, facts_.has_values);
    parsed.kv = kv_of(state_, facts_.has_values);
    const Bytes packed = codec::pack(state_, parsed, {}, encode_params, pool_);
    const Stopwatch decoding;
    const codec::Container container = codec::Container::read(packed);
    Buffer<uint8_t> restored = codec::unpack(
        container, [&](const Digest &) { return encode_params.profile; }, &converter(), pool_,
        encode_params.side_information);
    score.restore_seconds = decoding.seconds();
    score.token_bits = 8 * static_cast<double>(packed.size() - container.rest.size) / static_cast<double>(n_prefix_);
    score.bits = score.token_bits / static_cast<double>(values_per_token(parsed.layout.shape));
    return restored;
}

Score Trial::score_coded(const codec::EncodeParams &encode_params) const {
    Score size;
    Score result = score(round_trip(encode_params, size).view());
    result.add(size, 1);
    return result;
}

} // namespace kvseq::calibrate
