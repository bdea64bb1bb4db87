#include "codec/lossy/encoder/rate_control.h"

#include "base/cpu.h"
#include "base/media.h"
#include "codec/lossy/encoder/ends.h"
#include "codec/lossy/encoder/importance.h"
#include "codec/lossy/encoder/ordered_sum.h"
#include "codec/lossy/encoder/sinks.h"
#include "codec/lossy/encoder/steps_v1.h"
#include "codec/lossy/section.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <unordered_map>

namespace kvseq::codec::lossy {
namespace {

// ---- The rules' constants. Each paragraph starts with the name of its rule in RateRules.

// A number that differs between the two lossy levels.
struct PerLevel {
    float high;
    float compact;
};

// Without a profile, a head's step is this fraction of its typical value. Nothing has checked the model, so these are
// two thirds of the steps of q5_0 and q4_0 themselves.
constexpr PerLevel kUncalibratedStep{0.09F, 0.18F};

// token_steps: the step that minimizes bits plus KL goes with the inverse square root of a row's importance, which
// importance.h foresees. No step is finer than this, in quarter octaves, since the maps have only 8 bits.
constexpr float kFinestRowStep = -16;
// In text that is unlike the calibration's, every token may look unimportant. Attention goes to some of them all the
// same, so a chunk's importances are raised together until their mean is at least this.
constexpr float kMinMeanImportance = 0.7F;

// finer_ends: ends.h adds to the importance of the tokens before each likely end. It leaves a short turn's last tokens
// coarser than calibration measured. To keep the promise at its end, the step shrinks by this much, times the share of
// the prefix that is old.
constexpr float kLaterTurnReduction = 0.15F;

// finer_short_prefix: attention is spread over fewer tokens in a short prefix, so an error in each costs more than
// calibration measured. Below this length, the step goes with the fourth root of the length.
constexpr float kShortPrefixTokens = 1024;

// finer_dominant_token: the positions of one token err alike, and attention adds those errors up. So a chunk's
// least mean importance grows with its collision probability, which is about 0.02 in prose and 0.06 in a log. Without
// importances, the step shrinks with it, by this much if the chunk holds one token alone.
constexpr float kImportancePerCollision = 12;
constexpr float kDominantTokenReduction = 0.5F;

// exact_first_tokens: most heads rest their attention on a sink, so an error there reaches every later token.
// Calibration counts the sinks that start a sequence. Without a profile, all of kSinkTokens are taken for sinks.

// exact_detected_sinks: other sinks come with the text. sinks.h finds them.
constexpr uint32_t kMinTokensToCompare = 16;

// exact_repeated_token: after a long run of one token, the KL of q5_0 and q4_0 can be at the noise floor, which no step
// gets under. And where such runs alternate with other tokens, the model is chaotic: even q8_0 has a KL of 0.4. So no
// step can keep a level's promise in either. This probability is that of a token at about four positions in five.
constexpr uint32_t kMinRepeatedTokens = 64;
constexpr float kRepeatedCollisionProbability = 0.6F;

// exact_outliers: a row is kept exactly if a value lies this many steps from the mean, where 16-bit arithmetic gives
// out, or if its mean squared error comes to more than a squared step. Quantizing alone gives about a fifteenth of one.
constexpr float kMaxQuantizedSteps = 2000;
constexpr float kMaxMeanSquaredError = 1;
constexpr float kMaxF16 = 65504;

// dead_zone: a wide dead zone saves bits, but its errors are biased, and a bias adds up in attention. So this is
// narrow, even on axes that are nearly always zero.
constexpr float kPlainThreshold = 0.5F;
constexpr float kDeadZoneThreshold = 0.52F;

// delta_dead_zone: a reference row is off by its own rounding already. So the least change would tip many values over
// to the next step, for no real gain, and each of those would change the next stage. A row takes the widest of these
// thresholds that keeps its squared error within a factor of what the default one gives. With a factor of 1, a delta
// would cost two fifths of a first copy and not a quarter, and still be less faithful than one.
constexpr std::array<float, 3> kDeltaThresholdsWidestFirst{0.9F, 0.75F, 0.65F};
constexpr float kMaxDeltaErrorGrowth = 1.5F;

// error_feedback: attention spreads over the positions that hold one token, so the error that they have in common adds
// up, while the rest averages out. Each position therefore cancels a share of its token's accumulated error. Errors
// count in each row's own steps, so that a fine row is not made to correct coarse ones.
constexpr float kErrorFeedbackShare = 0.25F;
constexpr float kAccumulatedErrorDecay = 0.9F;

// tile_means: an error that many neighbouring tokens share adds up in attention too. The fewer the rows, the more of
// their mean error is chance, and not worth its bits. One row's error has a standard deviation of about this many
// steps, and a column's sum is only coded if it exceeds the deviation that chance would give it.
constexpr float kRowErrorDeviation = 0.3F;

// lossless_fallback: a quantized cache is small already, and exact rows are not compressed, so lossless coding can be
// the smaller. It is not tried where the lossy chunks are this many times smaller than the cache.
constexpr uint64_t kUnbeatableRatio = 2;

// ---- Steps

// The probability that two of a chunk's positions hold the same token. It is near 0 in all but very repetitive text,
// and it is 0 if the tokens are not known.
float collision_probability(const Tokens &tokens, const ChunkRange &chunk) {
    const size_t count = chunk.count;
    if (tokens.size() < chunk.begin + count || count < 2) {
        return 0;
    }
    std::unordered_map<int32_t, size_t> occurrences;
    size_t n_equal_pairs = 0;
    for (size_t position = chunk.begin; position < chunk.begin + count; ++position) {
        size_t &n_earlier = occurrences[tokens[position]];
        n_equal_pairs += n_earlier;
        ++n_earlier;
    }
    return 2 * static_cast<float>(n_equal_pairs) / static_cast<float>(count * (count - 1));
}

// The factor on every step that depends on the prefix's length, and on how much of it was stored before.
float step_factor_of_prefix(const RateRules &rules, const std::vector<uint32_t> &ends) {
    if (ends.empty()) {
        return 1;
    }
    const auto length = static_cast<float>(ends.back());
    const float old_share = static_cast<float>(ends.front()) / length;
    const float for_later_turn = rules.finer_ends ? 1 - kLaterTurnReduction * old_share : 1;
    const float for_length = rules.finer_short_prefix ? std::sqrt(std::sqrt(length / kShortPrefixTokens)) : 1;
    return std::min(for_later_turn, for_length);
}

// Sets the chunk's step, and with Method::calibrated appends its rows' needs to the plan.
void plan_steps(RatePlan &plan, const EncodeParams &params, float collisions, ChunkRange &chunk) {
    const RateRules &rules = params.rate_rules;
    const float uncalibrated_step = params.level == Level::high ? kUncalibratedStep.high : kUncalibratedStep.compact;
    chunk.step = rules.step_factor * (params.profile ? params.step : uncalibrated_step);
    if (params.profile && params.profile->method() == Method::calibrated) {
        chunk.step *= step_factor_of_prefix(rules, params.ends);
        for (uint32_t position = chunk.begin; position < chunk.used_end(); ++position) {
            RowNeeds &needs = plan.needs.emplace_back();
            needs.min_mean_importance = kMinMeanImportance + kImportancePerCollision * collisions;
            needs.recency = rules.finer_ends ? recency_at(params.ends, position) : 0;
        }
        return;
    }
    chunk.step *= 1 - kDominantTokenReduction * collisions;
    if (params.profile) {
        shape_steps_v1(params, chunk);
    }
}

// ---- Rows that are kept exactly

// Marks those of the job's positions that lie in [begin, end).
void keep_exactly(RatePlan &plan, const EncodeJob &job, size_t begin, size_t end) {
    for (size_t position = std::max<size_t>(begin, job.begin); position < std::min<size_t>(end, job.end); ++position) {
        plan.is_exact[position - job.begin] = true;
    }
}

// The steps were chosen on text, and say nothing of how much error an image or a sound can bear.
void keep_media(RatePlan &plan, const EncodeJob &job) {
    for (size_t position = job.begin; position < std::min<size_t>(job.end, job.tokens.size()); ++position) {
        if (is_media(job.tokens[position])) {
            plan.is_exact[position - job.begin] = true;
            plan.has_many_exact_rows = true;
        }
    }
}

void keep_detected_sinks(RatePlan &plan, const EncodeJob &job, const Geometry &geometry) {
    // A short range is judged together with the positions before it, as far as the cache holds them.
    const uint32_t n_wanted = std::min(job.end - job.kv.begin, kMinTokensToCompare);
    const uint32_t first = std::min(job.begin, job.end - n_wanted);
    const std::vector<bool> is_sink = detect_sinks(job.kv, geometry, first, job.end, job.pool);
    for (uint32_t position = job.begin; position < job.end; ++position) {
        if (is_sink[position - first]) {
            plan.is_exact[position - job.begin] = true;
        }
    }
    // If that is still too few to compare, any of the sequence's first positions could be a sink.
    if (job.end - first < kMinTokensToCompare) {
        keep_exactly(plan, job, 0, kSinkTokens);
    }
}

// ---- Rounding

// Rounds a value's magnitude up if its fraction is at least `threshold`, and else down.
inline int32_t round_at(float threshold, float value) {
    constexpr float kLimit = entropy::kMaxResidual;
    const auto magnitude = static_cast<int32_t>(std::min(std::abs(value) + (1 - threshold), kLimit));
    return value < 0 ? -magnitude : magnitude;
}

float squared_rounding_error(float threshold, const float *values, size_t count) {
    return ordered_sum(count, [&](size_t c) {
        const float error = values[c] - static_cast<float>(round_at(threshold, values[c]));
        return error * error;
    });
}

// The arrays that quantizing a row goes through. None overlaps another, which lets the loop vectorize.
struct RowArrays {
    const float *__restrict targets;
    const float *__restrict steps;
    const float *__restrict inverse_steps;
    float *__restrict values;
    float *__restrict token_errors;
    int16_t *__restrict integers;
};

void quantize_columns(const Rounding rounding, float step_scale, const RowArrays row, size_t width) {
    const float inverse_scale = 1 / step_scale;
    for (size_t c = 0; c < width; ++c) {
        const float error = (row.targets[c] - row.values[c]) * (row.inverse_steps[c] * inverse_scale);
        const int32_t integer = round_at(rounding.threshold, error + rounding.error_feedback * row.token_errors[c]);

        // No more than a step is remembered, so that one clipped value cannot disturb its token's later positions.
        const float remaining_error = std::max(-1.0F, std::min(error - static_cast<float>(integer), 1.0F));
        row.token_errors[c] = kAccumulatedErrorDecay * row.token_errors[c] + remaining_error;
        row.values[c] += static_cast<float>(integer) * (row.steps[c] * step_scale);
        row.integers[c] = static_cast<int16_t>(integer);
    }
}

// ---- Corrections

// `errors` are a row's, in steps.
bool is_error_too_large(const float *errors, size_t width, float step_scale) {
    const float squared_error = ordered_sum(width, [&](size_t c) { return errors[c] * errors[c]; });
    return std::isnan(squared_error) ||
           squared_error > kMaxMeanSquaredError * step_scale * step_scale * static_cast<float>(width);
}

// `error_sums` are each column's, in steps, over rows with those sums of their shares and of their squared shares.
void quantize_tile_mean(const float *error_sums, float shares, float squared_shares, size_t width, int16_t *tile_mean) {
    const float chance = kRowErrorDeviation * std::sqrt(squared_shares);
    const float scale = shares > 0 ? 1 / (kTileMeanStep * shares) : 0;
    for (size_t c = 0; c < width; ++c) {
        const bool is_significant = std::abs(error_sums[c]) > chance;
        tile_mean[c] = static_cast<int16_t>(is_significant ? round_at(kPlainThreshold, error_sums[c] * scale) : 0);
    }
}

} // namespace

RatePlan plan_rate(const EncodeJob &job, const Geometry &geometry) {
    const EncodeParams &params = job.params;
    const RateRules &rules = params.rate_rules;
    const bool has_profile = params.profile != nullptr;

    RatePlan plan;
    plan.chunks = cut_into_chunks(job.begin, job.end, params.cuts);
    plan.is_exact.resize(job.end - job.begin);
    for (ChunkRange &chunk : plan.chunks) {
        const float collisions = collision_probability(job.tokens, chunk);
        plan_steps(plan, params, rules.finer_dominant_token ? collisions : 0, chunk);
        const bool is_one_token = chunk.count >= kMinRepeatedTokens && collisions > kRepeatedCollisionProbability;
        if (has_profile && rules.exact_repeated_token && is_one_token) {
            keep_exactly(plan, job, chunk.begin, chunk.used_end());
            plan.has_many_exact_rows = true;
        }
    }
    keep_media(plan, job);
    if (rules.exact_first_tokens) {
        keep_exactly(plan, job, 0, has_profile ? params.profile->n_sinks : kSinkTokens);
    }
    if (rules.exact_detected_sinks) {
        keep_detected_sinks(plan, job, geometry);
    }
    return plan;
}

std::vector<int8_t> choose_row_steps(const RateRules &rules, const ImportanceModel &model,
                                     const std::vector<float> &importances, const RowNeeds *needs) {
    const float mean =
        std::accumulate(importances.begin(), importances.end(), 0.0F) / static_cast<float>(importances.size());
    std::vector<int8_t> codes;
    for (size_t row = 0; row < importances.size(); ++row) {
        const float min_mean = needs[row].min_mean_importance;
        const float from_afar = rules.token_steps ? importances[row] * std::max(1.0F, min_mean / mean) : min_mean;
        const float importance = from_afar + model.recency_weight() * needs[row].recency;
        const float code = -0.5F * kRowStepsPerOctave * approximate_log2(importance); // finite, even for NaN
        codes.push_back(static_cast<int8_t>(std::lround(std::clamp<float>(code, kFinestRowStep, kMaxRowStepCode))));
    }
    return codes;
}

// A head's step follows its typical size, as the steps of llama.cpp's own cache types do.
uint8_t choose_head_step(const ChunkRange &chunk, Rows<const float> head, size_t head_size) {
    // The typical energy is a geometric mean, which outliers barely move. A float's bits are nearly its logarithm, so
    // their mean serves, and is the same on every machine.
    uint64_t sum_of_bits = 0;
    uint64_t n_nonzero_rows = 0;
    vectorized([&] {
        for (size_t row = 0; row < chunk.count; ++row) {
            const float *values = head[row];
            const float energy = ordered_sum(head_size, [&](size_t c) { return values[c] * values[c]; });
            if (energy > 0) {
                sum_of_bits += load<uint32_t>(&energy);
                ++n_nonzero_rows;
            }
        }
    });
    const auto mean_bits = static_cast<uint32_t>(n_nonzero_rows > 0 ? sum_of_bits / n_nonzero_rows : 0);
    const float typical_value = std::sqrt(load<float>(&mean_bits) / static_cast<float>(head_size));
    return encode_step(chunk.step * typical_value);
}

float max_quantized_value(const RateRules &rules, const ChunkRange &chunk, bool has_profile) {
    if (has_profile && rules.exact_outliers) {
        return kMaxQuantizedSteps * chunk.step;
    }
    return kMaxF16; // the history is f16
}

Rounding default_rounding(const RateRules &rules) {
    Rounding rounding;
    rounding.threshold = rules.dead_zone ? kDeadZoneThreshold : kPlainThreshold;
    rounding.error_feedback = rules.error_feedback ? kErrorFeedbackShare : 0;
    return rounding;
}

Rounding reference_row_rounding(const RateRules &rules, const float *errors, size_t width) {
    const Rounding usual = default_rounding(rules);
    if (!rules.delta_dead_zone) {
        return usual;
    }
    const float max_error = kMaxDeltaErrorGrowth * squared_rounding_error(usual.threshold, errors, width);
    for (const float threshold : kDeltaThresholdsWidestFirst) {
        if (squared_rounding_error(threshold, errors, width) <= max_error) {
            // The reference row had its error feedback when it was coded.
            Rounding wide;
            wide.threshold = threshold;
            return wide;
        }
    }
    return usual;
}

Quantizer::Quantizer(size_t width, size_t n_token_indices)
    : width_(width), steps_(width), inverse_steps_(width), token_errors_(n_token_indices * width) {}

void Quantizer::set_steps(const float *steps) {
    for (size_t c = 0; c < width_; ++c) {
        steps_[c] = steps[c];
        inverse_steps_[c] = 1 / steps_[c];
    }
}

void Quantizer::quantize_row(Rounding rounding, float step_scale, size_t token_index, const float *targets,
                             float *values, int16_t *integers) {
    RowArrays row{};
    row.targets = targets;
    row.steps = steps_.data();
    row.inverse_steps = inverse_steps_.data();
    row.values = values;
    row.token_errors = &token_errors_[token_index * width_];
    row.integers = integers;
    vectorized([&] { quantize_columns(rounding, step_scale, row, width_); });
}

void correct_tile(const RateRules &rules, const QuantizedTile &tile, uint8_t *is_exact, int16_t *tile_mean) {
    const size_t width = tile.width;
    std::vector<float> inverse_steps(width);
    std::vector<float> errors(width);
    std::vector<float> error_sums(width);
    vectorized([&, width] {
        for (size_t c = 0; c < width; ++c) {
            inverse_steps[c] = 1 / tile.steps[c];
        }
        float shares = 0;
        float squared_shares = 0;
        for (size_t row = 0; row < tile.n_rows; ++row) {
            for (size_t c = 0; c < width; ++c) {
                errors[c] = (tile.targets[row][c] - tile.values[row][c]) * inverse_steps[c];
            }
            if (rules.exact_outliers && is_error_too_large(errors.data(), width, std::max(tile.shares[row], 1.0F))) {
                is_exact[row] = true;
            }
            if (is_exact[row]) {
                continue;
            }
            for (size_t c = 0; c < width; ++c) {
                error_sums[c] += errors[c];
            }
            shares += tile.shares[row];
            squared_shares += tile.shares[row] * tile.shares[row];
        }
        if (rules.tile_means) {
            quantize_tile_mean(error_sums.data(), shares, squared_shares, width, tile_mean);
        }
    });
}

bool should_try_lossless(const EncodeJob &job, const RatePlan &plan, uint64_t lossy_bytes) {
    if (!job.params.rate_rules.lossless_fallback) {
        return false;
    }
    if (job.kv.shape.is_unquantized() && !plan.has_many_exact_rows) {
        return false;
    }
    const uint64_t cache_bytes = (job.end - job.begin) * job.kv.shape.token_bytes();
    return kUnbeatableRatio * lossy_bytes >= cache_bytes;
}

} // namespace kvseq::codec::lossy
