#include "calibrate/common/trial.h"

#include "base/clock.h"
#include "calibrate/algebra/softmax.h"
#include "codec/common/values.h"
#include "codec/container.h"
#include "model/geometry.h"
#include "model/ggml_types.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

// Returns the block size of the Hadamard rotation to apply before a tensor is quantized, as llama.cpp would for a
// quantized cache. It is 0 if the tensor is rotated already, or its rows are no whole number of blocks.
size_t rotation_block(const state::Shape &shape, size_t tensor) {
    constexpr size_t kBlock = 64;
    const bool is_key = tensor < shape.n_layers();
    const uint32_t present_block = is_key ? shape.hadamard_k : shape.hadamard_v;
    if (present_block != 0 || values_per_row(shape.tensors[tensor]) % kBlock != 0) {
        return 0;
    }
    return kBlock;
}

// Rounds a tensor's values to those that `type` can hold. The tensor keeps its own type.
void requantize_tensor(const state::Kv &kv, size_t tensor, ggml_type type) {
    const state::TensorShape &shape = kv.shape.tensors[tensor];
    const size_t width = values_per_row(shape);
    const size_t block = rotation_block(kv.shape, tensor);
    Bytes quantized(converter().bytes_for(type, width));
    if (quantized.empty()) {
        fail(KVSEQ_ERR_MODEL, "this model's cache is ", width, " channels wide, which llama.cpp cannot quantize");
    }

    Bytes row(shape.row_bytes);
    std::vector<float> values(width);
    for (size_t position = kv.begin; position < kv.end(); ++position) {
        kv.read(kv.all_of(tensor), position, /*count=*/1, row.data(), /*stride=*/0);
        converter().to_floats(shape.type, row.data(), values.data(), width);
        codec::hadamard(values.data(), width, block);
        converter().from_floats(type, values.data(), quantized.data(), width);

        converter().to_floats(type, quantized.data(), values.data(), width);
        codec::hadamard(values.data(), width, block);
        converter().from_floats(shape.type, values.data(), row.data(), width);
        kv.write(kv.all_of(tensor), position, /*count=*/1, row.data(), /*stride=*/0);
    }
}

void requantize(const state::Kv &kv, bool has_values, ggml_type type, Pool &pool) {
    const size_t n_tensors = has_values ? kv.shape.tensors.size() : kv.shape.n_layers();
    pool.each(n_tensors, [&](size_t tensor) { requantize_tensor(kv, tensor, type); });
}

// Returns the bits that each value takes in one of the baselines' types, with its share of the block's scale.
double bits_per_value(ggml_type type) {
    constexpr size_t kBlockValues = 32;
    return 8 * static_cast<double>(converter().bytes_for(type, kBlockValues)) / kBlockValues;
}

// As state::parse(), but the result always has a `kv`, which can convert from any cache type.
state::Parsed parse_readable(View state, bool has_values) {
    state::Parsed parsed = state::parse(state, has_values);
    if (!parsed.kv) {
        fail(KVSEQ_ERR_MODEL,
             "this model's state has no attention cache that kvseq can read, so it is kept losslessly and whole");
    }
    add_converter(*parsed.kv);
    return parsed;
}

} // namespace

void Score::add(const Score &other, double share) {
    kl += share * other.kl;
    kl_quote += share * other.kl_quote;
    top1 += share * other.top1;
    bits += share * other.bits;
    bits_per_token += share * other.bits_per_token;
    restore_seconds += share * other.restore_seconds;
}

Tokens with_tail(const Tokens &text, size_t n_prefix) {
    Tokens tokens = prefix_of(text, n_prefix + kNextTokens);
    // The quotation starts 30% of the way into the prefix: past the sinks, and far from the recent tokens.
    const int32_t *quotation = text.data() + n_prefix * 3 / 10;
    tokens.insert(tokens.end(), quotation, quotation + kQuoteTokens);
    return tokens;
}

state::Kv parse_attention_kv(View state, bool has_values) { return parse_readable(state, has_values).kv.value(); }

std::optional<state::Kv> parse_window_kv(View state, bool has_values) {
    return state::parse_window(state, parse_readable(state, has_values)).kv;
}

Trial::Trial(std::shared_ptr<TailModel> model, View state, const ModelFacts &facts, const Tokens &text, Pool &pool)
    : model_(std::move(model)), pool_(pool), state_(state), facts_(facts),
      n_prefix_(parse_attention_kv(state, facts.has_values).n_tokens), n_vocabulary_(model_->vocabulary_size()),
      tokens_(with_tail(text, n_prefix_)), probabilities_(kTailTokens * n_vocabulary_), entropies_(kTailTokens) {
    model_->load(state);
    const std::vector<const float *> logits = model_->evaluate(tokens_, n_prefix_);
    pool.each(kTailTokens, [&](size_t token) {
        float *probabilities = &probabilities_[token * n_vocabulary_];
        softmax(logits[token], n_vocabulary_, probabilities);
        entropies_[token] = cross_entropy(probabilities, logits[token], n_vocabulary_);
    });
}

Score Trial::score(View changed) const {
    Score mean;
    const Stopwatch loading;
    model_->load(changed);
    mean.restore_seconds = loading.seconds();

    const std::vector<const float *> logits = model_->evaluate(tokens_, n_prefix_);
    std::vector<Score> by_token(kTailTokens);
    pool_.each(kTailTokens, [&](size_t token) {
        const float *original = &probabilities_[token * n_vocabulary_];
        by_token[token].kl = cross_entropy(original, logits[token], n_vocabulary_) - entropies_[token];
        if (argmax(original, n_vocabulary_) == argmax(logits[token], n_vocabulary_)) {
            by_token[token].top1 = 1;
        }
    });

    for (const Score &token_score : by_token) {
        mean.add(token_score, 1.0 / kTailTokens);
    }
    for (size_t token = kNextTokens; token < kTailTokens; ++token) {
        mean.kl_quote += by_token[token].kl / kQuoteTokens;
    }
    return mean;
}

Score Trial::score_requantized(ggml_type type) const {
    const Buffer<uint8_t> rounded(state_.size);
    std::copy_n(state_.data, state_.size, rounded.data());
    const state::Kv kv = parse_attention_kv(rounded.view(), facts_.has_values);
    requantize(kv, facts_.has_values, type, pool_);
    if (const auto window = parse_window_kv(rounded.view(), facts_.has_values)) {
        requantize(*window, facts_.has_values, type, pool_);
    }

    Score result = score(rounded.view());
    result.bits = bits_per_value(type);
    result.bits_per_token = result.bits * static_cast<double>(values_per_token(kv.shape));
    // The state still has its original type, so its loading time says nothing of a quantized cache's.
    result.restore_seconds = 0;
    return result;
}

Score Trial::score_coded(const codec::EncodeParams &params) const {
    Score coding;
    const Buffer<uint8_t> decoded = round_trip(params, coding);
    Score result = score(decoded.view());
    result.add(coding, /*share=*/1);
    return result;
}

Buffer<uint8_t> Trial::round_trip(codec::EncodeParams params, Score &score) const {
    params.window_geometry = window_geometry_of(facts_);
    const state::Parsed parsed = parse_readable(state_, facts_.has_values);
    const Bytes packed = codec::pack(state_, parsed, {}, params, pool_);

    const codec::ProfileSource profiles = [&](const Digest &) { return params.profile; };
    const Stopwatch decoding;
    const codec::Container container = codec::Container::read(packed);
    Buffer<uint8_t> decoded = codec::unpack(container, profiles, &converter(), pool_, params.side_information);
    score.restore_seconds = decoding.seconds();

    // A checkpoint does not grow with the prefix, so the sizes leave it out.
    const size_t attention_bytes = packed.size() - container.checkpoint.size;
    score.bits_per_token = 8 * static_cast<double>(attention_bytes) / static_cast<double>(n_prefix_);
    score.bits = score.bits_per_token / static_cast<double>(values_per_token(parsed.layout.shape));
    return decoded;
}

} // namespace kvseq::calibrate
