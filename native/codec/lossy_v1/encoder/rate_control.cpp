#include "codec/lossy_v1/encoder/rate_control.h"

#include "base/cpu.h"
#include "codec/common/values.h"
#include "codec/lossy_v1/encoder/ordered_sum.h"
#include "codec/lossy_v1/section.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <unordered_map>

namespace kvseq::codec::lossy_v1 {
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

// finer_start: any prefix may be restored alone. In a short one each token draws more attention, and fewer errors
// average out.
constexpr PerLevel kFirstChunkScale{0.66F, 0.8F};
constexpr float kSecondChunkScale = 0.92F;

// finer_long_context: past the length that calibration measures, recall from afar suffers sooner than the calibration
// shows. `high` has the least margin to spare.
constexpr uint32_t kCalibratedLength = 2048;
constexpr PerLevel kLongContextScale{0.7F, 0.87F};

// finer_ends: what follows a prefix attends most to its last tokens, so that the last 8 of 2,048 carry a quarter of the
// KL. Steps therefore shrink towards each likely end, along a ramp. The ramp is a fraction of the tokens since the
// previous end, which keeps its cost near 1%. The fraction is larger before the sequence's first end.
constexpr uint32_t kMaxRampTokens = 128;
constexpr uint32_t kFirstRampDivisor = 4;
constexpr uint32_t kLaterRampDivisor = 16;
struct RampPart {
    uint32_t divisor;   // the part is the last 1 / divisor of the ramp
    uint8_t step_scale; // out of kFullStepScale
};
constexpr std::array<RampPart, 3> kRampParts{{{16, 6}, {4, 9}, {1, 13}}};

// finer_dominant_token: the positions of one token err alike, and attention adds those errors up. A chunk's step
// shrinks with its collision probability, by this much if it holds one token alone.
constexpr float kDominantTokenReduction = 0.5F;

// exact_first_tokens: most heads rest their attention on a sink, so an error there reaches every later token.
// Calibration counts the sinks that start a sequence. Without a profile, all of kSinkTokens are taken for sinks.

// exact_detected_sinks: other sinks come with the text, such as a doubled first token, an opening newline or an
// end-of-text token. Attending to a sink must add little, so in the deep layers its V is far smaller than its
// neighbours'. In SmolLM2 a sink has at most 0.14 of the median energy, and other tokens have 0.4 or more.
constexpr float kMaxSinkEnergy = 0.25F;
constexpr size_t kMaxVotingLayers = 7;
constexpr uint32_t kMinTokensForMedian = 16;

// exact_repeated_token: after a long run of one token, the KL of q5_0 and q4_0 can be at the noise floor, which no step
// gets under. So no step can keep a level's promise there.
constexpr uint32_t kMinRepeatedTokens = 64;
constexpr float kRepeatedCollisionProbability = 0.9F;

// exact_outliers: a row is kept exactly if a value lies this many steps from the mean, where 16-bit arithmetic gives
// out, or if its mean squared error comes to more than a squared step. Quantizing alone gives about a fifteenth of one.
constexpr float kMaxQuantizedSteps = 2000;
constexpr float kMaxMeanSquaredError = 1;
constexpr float kMaxF16 = 65504;

// dead_zone: a wide dead zone saves bits, but its errors are biased, and a bias adds up in attention. So this is
// narrow.
constexpr float kPlainThreshold = 0.5F;
constexpr float kDeadZoneThreshold = 0.52F;

// adaptive_dead_zone: in a column that is nearly always zero, any other integer costs many bits. The threshold grows
// with the fourth power of the column's recent rate of zeros, by at most this much.
constexpr float kMaxWidening = 0.13F;
constexpr float kInitialZeroRate = 0.7F;
constexpr float kZeroRateUpdate = 1.0F / 48;

// delta_dead_zone: a reference row is off by its own rounding already. So the least change would tip many values over
// to the next step, for no real gain, and each of those would change the next stage. A row takes the widest of these
// thresholds that keeps its squared error within a factor of what the default one gives. With a factor of 1, a delta
// would cost two fifths of a first copy and not a quarter, and still be less faithful than one.
constexpr std::array<float, 3> kDeltaThresholdsWidestFirst{0.9F, 0.75F, 0.65F};
constexpr float kMaxDeltaErrorGrowth = 1.5F;

// error_feedback: attention spreads over the positions that hold one token, so the error that they have in common adds
// up, while the rest averages out. Each position therefore cancels a share of its token's accumulated error.
constexpr float kErrorFeedbackShare = 0.15F;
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

// The factor on a profile's step in the chunk that starts at `position`. A step for a KL is scaled as `high`'s is.
float position_scale(const EncodeParams &params, uint32_t position) {
    const RateRules &rules = params.rate_rules;
    const bool is_compact = params.level == Level::compact;
    if (rules.finer_start && position < kChunkTokens) {
        return is_compact ? kFirstChunkScale.compact : kFirstChunkScale.high;
    }
    if (rules.finer_start && position < 2 * kChunkTokens) {
        return kSecondChunkScale;
    }
    if (rules.finer_long_context && position >= kCalibratedLength) {
        return is_compact ? kLongContextScale.compact : kLongContextScale.high;
    }
    return 1;
}

float chunk_step(const EncodeParams &params, uint32_t position, float collisions) {
    float step = 0;
    if (params.profile) {
        step = params.step * position_scale(params, position);
    } else {
        step = params.level == Level::high ? kUncalibratedStep.high : kUncalibratedStep.compact;
    }
    if (params.rate_rules.finer_dominant_token) {
        step *= 1 - kDominantTokenReduction * collisions;
    }
    return step * params.rate_rules.step_factor;
}

// The step scale of one position, on the ramp towards the next of `ends`.
uint8_t ramp_step_scale(const std::vector<uint32_t> &ends, uint32_t position) {
    const auto next = std::upper_bound(ends.begin(), ends.end(), position);
    if (next == ends.begin() || next == ends.end()) {
        return kFullStepScale;
    }
    const uint32_t next_end = *next;
    const uint32_t previous_end = *std::prev(next);
    const uint32_t divisor = previous_end == 0 ? kFirstRampDivisor : kLaterRampDivisor;
    const uint32_t ramp_tokens = std::min((next_end - previous_end) / divisor, kMaxRampTokens);
    const uint32_t tokens_after = next_end - 1 - position;
    for (const RampPart &part : kRampParts) {
        if (tokens_after * part.divisor < ramp_tokens) {
            return part.step_scale;
        }
    }
    return kFullStepScale;
}

// A chunk's step scales, run-length coded as Payload::step_scales describes.
Bytes ramp_step_scales(const std::vector<uint32_t> &ends, const ChunkRange &chunk) {
    Bytes pairs;
    for (uint32_t row = 0; row < chunk.count; ++row) {
        const uint8_t scale = ramp_step_scale(ends, chunk.begin + row);
        const bool is_last_row = row + 1 == chunk.count;
        const uint8_t next_scale = is_last_row ? kFullStepScale : ramp_step_scale(ends, chunk.begin + row + 1);
        if (scale != next_scale) {
            pairs.push_back(static_cast<uint8_t>(row));
            pairs.push_back(scale);
        }
    }
    return pairs;
}

// ---- Rows that are kept exactly

// The squared length of one layer's V at each of positions [begin, end).
std::vector<float> v_energies(const state::Kv &kv, const Slice &layer, uint32_t begin, uint32_t end) {
    std::vector<float> buffer(kTileTokens * layer.width());
    const Rows<float> rows{buffer.data(), layer.width()};
    const size_t width_v = layer.width() - layer.width_k();
    std::vector<float> energies;
    for (size_t position = begin; position < end; position += kTileTokens) {
        const size_t n_rows = std::min(kTileTokens, end - position);
        read_values(kv, layer, position, n_rows, rows);
        for (size_t row = 0; row < n_rows; ++row) {
            const float *v = rows[row] + layer.width_k();
            const float energy = std::inner_product(v, v + width_v, v, 0.0F);
            energies.push_back(std::isnan(energy) ? INFINITY : energy); // NaN cannot be sorted
        }
    }
    return energies;
}

float median_of(std::vector<float> values) {
    const auto middle = values.begin() + static_cast<ptrdiff_t>(values.size() / 2);
    std::nth_element(values.begin(), middle, values.end());
    return *middle;
}

// For each of positions [begin, end), whether its V is as small as a sink's in most of a sample of the deeper layers.
// This finds no sink in an MLA cache, which has no V, nor where sinks are the majority.
std::vector<bool> has_small_v(const EncodeJob &job, const Geometry &geometry, uint32_t begin, uint32_t end) {
    const size_t first_deep_layer = geometry.layers.size() / 2;
    const size_t n_deep_layers = geometry.layers.size() - first_deep_layer;
    const size_t n_voters = std::min(n_deep_layers, kMaxVotingLayers);
    std::vector<std::vector<float>> energies(n_voters);
    job.pool.each(n_voters, [&](size_t voter) {
        const size_t layer = first_deep_layer + voter * n_deep_layers / n_voters;
        energies[voter] = v_energies(job.kv, geometry.whole(layer), begin, end);
    });

    std::vector<size_t> votes(end - begin);
    for (const std::vector<float> &layer_energies : energies) {
        const float limit = kMaxSinkEnergy * median_of(layer_energies);
        for (size_t i = 0; i < votes.size(); ++i) {
            if (layer_energies[i] < limit) {
                ++votes[i];
            }
        }
    }
    std::vector<bool> is_small;
    for (const size_t n_votes : votes) {
        is_small.push_back(2 * n_votes > n_voters);
    }
    return is_small;
}

// Marks those of the job's positions that lie in [begin, end).
void keep_exactly(RatePlan &plan, const EncodeJob &job, size_t begin, size_t end) {
    for (size_t position = std::max<size_t>(begin, job.begin); position < std::min<size_t>(end, job.end); ++position) {
        plan.is_exact[position - job.begin] = true;
    }
}

void keep_detected_sinks(RatePlan &plan, const EncodeJob &job, const Geometry &geometry) {
    // A short range is judged together with the positions before it, as far as the cache holds them.
    const uint32_t n_wanted = std::min(job.end - job.kv.begin, kMinTokensForMedian);
    const uint32_t first = std::min(job.begin, job.end - n_wanted);
    const std::vector<bool> is_sink = has_small_v(job, geometry, first, job.end);
    for (uint32_t position = job.begin; position < job.end; ++position) {
        if (is_sink[position - first]) {
            plan.is_exact[position - job.begin] = true;
        }
    }
    // If that is still too few for a median, any of the sequence's first positions could be a sink.
    if (job.end - first < kMinTokensForMedian) {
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
    float *__restrict zero_rates;
    int16_t *__restrict integers;
};

void quantize_columns(const Rounding rounding, const RowArrays row, size_t width) {
    for (size_t c = 0; c < width; ++c) {
        const float error = (row.targets[c] - row.values[c]) * row.inverse_steps[c];
        const float squared_zero_rate = row.zero_rates[c] * row.zero_rates[c];
        const float threshold = rounding.threshold + rounding.widening * squared_zero_rate * squared_zero_rate;
        const int32_t integer = round_at(threshold, error + rounding.error_feedback * row.token_errors[c]);

        // No more than a step is remembered, so that one clipped value cannot disturb its token's later positions.
        const float remaining_error = std::max(-1.0F, std::min(error - static_cast<float>(integer), 1.0F));
        row.token_errors[c] = kAccumulatedErrorDecay * row.token_errors[c] + remaining_error;
        row.zero_rates[c] += ((integer == 0 ? 1.0F : 0.0F) - row.zero_rates[c]) * kZeroRateUpdate;
        row.values[c] += static_cast<float>(integer) * row.steps[c];
        row.integers[c] = static_cast<int16_t>(integer);
    }
}

// ---- Corrections

// `errors` are a row's, in steps.
bool is_error_too_large(const float *errors, size_t width) {
    const float squared_error = ordered_sum(width, [&](size_t c) { return errors[c] * errors[c]; });
    return std::isnan(squared_error) || squared_error > kMaxMeanSquaredError * static_cast<float>(width);
}

// `error_sums` are each column's, over `n_rows` rows, in steps.
void quantize_tile_mean(const float *error_sums, size_t n_rows, size_t width, int16_t *tile_mean) {
    const float chance = kRowErrorDeviation * std::sqrt(static_cast<float>(n_rows));
    const float scale = 1 / (kTileMeanStep * static_cast<float>(std::max<size_t>(n_rows, 1)));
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
    plan.chunks = cut_into_chunks(job.begin, job.end);
    plan.is_exact.resize(job.end - job.begin);
    for (ChunkRange &chunk : plan.chunks) {
        const float collisions = collision_probability(job.tokens, chunk);
        chunk.step = chunk_step(params, chunk.begin, collisions);
        if (has_profile && rules.finer_ends) {
            chunk.step_scales = ramp_step_scales(params.ends, chunk);
        }
        const bool is_one_token = chunk.count >= kMinRepeatedTokens && collisions > kRepeatedCollisionProbability;
        if (has_profile && rules.exact_repeated_token && is_one_token) {
            keep_exactly(plan, job, chunk.begin, chunk.used_end());
            plan.has_exact_chunk = true;
        }
    }
    if (rules.exact_first_tokens) {
        keep_exactly(plan, job, 0, has_profile ? params.profile->n_sinks : kSinkTokens);
    }
    if (rules.exact_detected_sinks) {
        keep_detected_sinks(plan, job, geometry);
    }
    return plan;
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
    rounding.widening = rules.adaptive_dead_zone ? kMaxWidening : 0;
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
    : width_(width), steps_(width), inverse_steps_(width), zero_rates_(width, kInitialZeroRate),
      token_errors_(n_token_indices * width) {}

void Quantizer::set_steps(const float *steps, float scale) {
    for (size_t c = 0; c < width_; ++c) {
        steps_[c] = steps[c] * scale;
        inverse_steps_[c] = 1 / steps_[c];
    }
}

void Quantizer::quantize_row(Rounding rounding, size_t token_index, const float *targets, float *values,
                             int16_t *integers) {
    RowArrays row{};
    row.targets = targets;
    row.steps = steps_.data();
    row.inverse_steps = inverse_steps_.data();
    row.values = values;
    row.token_errors = &token_errors_[token_index * width_];
    row.zero_rates = zero_rates_.data();
    row.integers = integers;
    vectorized([&] { quantize_columns(rounding, row, width_); });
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
        size_t n_quantized_rows = 0;
        for (size_t row = 0; row < tile.n_rows; ++row) {
            for (size_t c = 0; c < width; ++c) {
                errors[c] = (tile.targets[row][c] - tile.values[row][c]) * inverse_steps[c];
            }
            if (rules.exact_outliers && is_error_too_large(errors.data(), width)) {
                is_exact[row] = true;
            }
            if (is_exact[row]) {
                continue;
            }
            for (size_t c = 0; c < width; ++c) {
                error_sums[c] += errors[c];
            }
            ++n_quantized_rows;
        }
        if (rules.tile_means) {
            quantize_tile_mean(error_sums.data(), n_quantized_rows, width, tile_mean);
        }
    });
}

bool should_try_lossless(const EncodeJob &job, const RatePlan &plan, uint64_t lossy_bytes) {
    if (!job.params.rate_rules.lossless_fallback) {
        return false;
    }
    if (job.kv.shape.is_unquantized() && !plan.has_exact_chunk) {
        return false;
    }
    const uint64_t cache_bytes = (job.end - job.begin) * job.kv.shape.token_bytes();
    return kUnbeatableRatio * lossy_bytes >= cache_bytes;
}

} // namespace kvseq::codec::lossy_v1
