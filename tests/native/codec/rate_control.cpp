// The rules of rate control do what they say, and each one's switch turns it off.
#include "base/media.h"
#include "codec/lossy/encoder/ends.h"
#include "codec/lossy/section.h"
#include "coding.h"

#include <set>

namespace kvseq::test {
namespace {

using namespace codec;

// The error over positions [first, last) under the default rules, as a share of that under `rules`.
double error_ratio(const Synthetic &source, EncodeParams params, const RateRules &rules, size_t first, size_t last) {
    const double usual_error = distance(source.kv(), round_trip(source, params).kv, first, last);
    params.rate_rules = rules;
    return usual_error / distance(source.kv(), round_trip(source, params).kv, first, last);
}

// The error over positions [first, last), as a share of that in the middle of the first 2,048.
double error_against_middle(const Synthetic &source, const state::Kv &decoded, size_t first, size_t last) {
    return distance(source.kv(), decoded, first, last) / distance(source.kv(), decoded, 1024, 1536);
}

TEST(a_profile_of_version_1_gets_the_steps_that_it_was_measured_with) {
    const Synthetic source(3072, kSmallShape);
    EncodeParams params = params_for(source, Method::calibrated_v1);
    params.ends = {0, 2000, 3072};
    const state::Built decoded = round_trip(source, params);
    CHECK(error_against_middle(source, decoded.kv, 0, 256) < 0.7);
    CHECK(error_against_middle(source, decoded.kv, 256, 512) < 0.95);
    CHECK(error_against_middle(source, decoded.kv, 512, 1024) > 0.97);
    CHECK(error_against_middle(source, decoded.kv, 1994, 2000) < 0.6);
    CHECK(error_against_middle(source, decoded.kv, 2048, 3000) < 0.75);
}

TEST(steps_shrink_towards_each_likely_end) {
    const Synthetic source(900);
    EncodeParams params = params_for(source, Method::calibrated);
    params.ends = {0, 400, 900};
    RateRules without;
    without.finer_ends = false;
    CHECK(error_ratio(source, params, without, 394, 400) < 0.4);
    CHECK(error_ratio(source, params, without, 400, 404) < 0.4); // what a template adds before the next message
    CHECK(error_ratio(source, params, without, 898, 900) < 0.4);
    CHECK(error_ratio(source, params, without, 500, 700) > 0.95);
}

TEST(a_prompt_evaluates_more_tokens_the_further_it_falls_short_of_a_likely_end) {
    const Synthetic source(900, kSmallShape);
    for (const Method method : kLossyMethods) {
        EncodeParams params = params_for(source, method);
        params.ends = {0, 300, 900};
        const Chunks chunks = encode_all(source, params);
        const auto n_to_evaluate = [&](uint32_t n_shared, uint32_t n_prompt) {
            const Payload payload = Payload::read(chunks[(n_shared - 1) / kChunkTokens].payload);
            return lossy::count_tokens_to_evaluate(payload, n_shared, n_prompt);
        };
        CHECK(n_to_evaluate(899, 900) == 0);
        CHECK(n_to_evaluate(900, 901) == 0);
        CHECK(n_to_evaluate(303, 310) == 0);
        CHECK(n_to_evaluate(280, 300) == 0); // another question of the same length
        const bool has_ends = method == Method::calibrated;
        CHECK(n_to_evaluate(250, 260) == (has_ends ? 10 : 0));
        CHECK(n_to_evaluate(320, 321) == (has_ends ? 32 : 0));
        CHECK(n_to_evaluate(600, 601) == (has_ends ? 32 : 0));
    }
}

TEST(a_later_turn_gets_a_finer_step) {
    const Synthetic source(1200, kSmallShape);
    EncodeParams params = params_for(source, Method::calibrated);
    Chunks chunks;
    for (const uint32_t end : {1100, 1200}) {
        params.ends = {end_of(chunks), end};
        extend(chunks, source, end, params);
    }
    CHECK(Payload::read(chunks.front().payload).step == params.step);
    CHECK(Payload::read(chunks.back().payload).step < 0.9 * params.step);
}

TEST(a_short_prefix_gets_a_finer_step) {
    const Synthetic source(64, kSmallShape);
    EncodeParams params = params_for(source, Method::calibrated);
    const auto step_with_end = [&](uint32_t end) {
        params.ends = {0, end};
        return Payload::read(encode_all(source, params).front().payload).step;
    };
    CHECK(step_with_end(64) == params.step / 2);
    CHECK(step_with_end(1024) == params.step);
    CHECK(step_with_end(4096) == params.step);
    params.rate_rules.finer_short_prefix = false;
    CHECK(step_with_end(64) == params.step);
}

// A synthetic profile's importance follows the first value of x, which at the first stage is one of V's.
TEST(a_step_follows_its_token_within_bounds) {
    const Synthetic source(256, {1, 1});
    const EncodeParams params = params_for(source, Method::calibrated);
    const auto set_v = [&](size_t position, float value) {
        const std::vector<float> row(16, value);
        std::vector<uint16_t> halves(row.size());
        kernels::f32_to_f16(row.data(), halves.data(), row.size());
        source.kv().write(source.kv().all_of(1), position, 1, halves.data(), 0);
    };
    const auto step_scales = [&](const EncodeParams &chosen) {
        const Chunks chunks = encode_all(source, chosen);
        const auto section =
            lossy::Section::read(Payload::read(chunks[0].payload).sections[0], Method::calibrated, 256);
        std::vector<float> scales;
        for (const int8_t code : section.row_steps) {
            scales.push_back(lossy::row_step_scale(code));
        }
        return scales;
    };
    set_v(100, 8);
    set_v(101, -8);
    set_v(102, 200);
    set_v(103, -200);
    const std::vector<float> scales = step_scales(params);
    CHECK(scales[100] < 0.6 && scales[101] > 1.3);
    CHECK(scales[102] > 0.1 && scales[102] < scales[100]);
    CHECK(scales[103] <= 4 && scales[103] > scales[101]);

    EncodeParams without = params;
    without.rate_rules.token_steps = false;
    CHECK(step_scales(without)[102] == 1 && step_scales(without)[103] == 1);
}

TEST(a_dominant_token_gets_finer_steps) {
    Synthetic source(512, kSmallShape);
    for (size_t position = 256; position < 512; ++position) {
        if (position % 4 != 0) {
            source.layout.head.tokens[position] = 7;
        }
    }
    RateRules without;
    without.finer_dominant_token = false;
    for (const Method method : kLossyMethods) {
        CHECK(error_ratio(source, params_for(source, method), without, 0, 256) > 0.95);
        CHECK(error_ratio(source, params_for(source, method), without, 256, 512) < 0.8);
    }
}

TEST(a_repeated_token_is_kept_exactly_in_the_smaller_form) {
    Synthetic source(256, kSmallShape);
    source.layout.head.tokens.assign(256, 7);
    EncodeParams params = params_for(source, Method::calibrated);
    const Chunks chunks = encode_all(source, params);
    CHECK(is_lossless(chunks[0].payload));

    params.rate_rules.lossless_fallback = false;
    const Chunks exact_rows = encode_all(source, params);
    CHECK(coded_size(exact_rows) > coded_size(chunks));
    CHECK(distance(source.kv(), source.decode(views_of(exact_rows), params).kv, 0, 256) == 0);

    params.rate_rules.exact_repeated_token = false;
    CHECK(distance(source.kv(), round_trip(source, params).kv, 0, 256) > 0);
}

TEST(a_medium_is_kept_exactly_and_what_follows_it_has_no_profile) {
    Synthetic source(1024, kSmallShape);
    const Tokens image = medium_tokens(digest(std::string("cat")), 100);
    std::copy(image.begin(), image.end(), &source.layout.head.tokens[480]);
    for (const Method method : kLossyMethods) {
        const EncodeParams params = params_for(source, method);
        const Chunks chunks = encode_all(source, params);
        const state::Built decoded = source.decode(views_of(chunks), params);
        CHECK(distance(source.kv(), decoded.kv, 480, 580) == 0);
        CHECK(distance(source.kv(), decoded.kv, 580, 1024) > 0);
        CHECK(distance(source.kv(), decoded.kv, 580, 1024) < kHighError);
        for (const codec::EncodedChunk &chunk : chunks) {
            CHECK(static_cast<bool>(codec::profile_of(chunk.payload)) == (uses_profile(method) && chunk.begin == 0));
        }
    }
}

TEST(outliers_are_never_clipped_and_nan_is_kept) {
    constexpr uint32_t kLength = 400;
    const Synthetic source(kLength);
    // 40, 250, the largest finite value, infinity, and a NaN with a payload.
    const std::vector<uint16_t> outliers{0x5100, 0x5bd0, 0xfbff, 0x7c00, 0xfd55};
    for (size_t i = 0; i < outliers.size(); ++i) {
        for (const size_t tensor : {1, 5}) { // a K and a V
            const state::Columns sixth_channel{tensor, 5 * sizeof(uint16_t), sizeof(uint16_t)};
            source.kv().write(sixth_channel, 50 + 60 * i, 1, &outliers[i], 0);
        }
    }
    for (const Method method : kLossyMethods) {
        const state::Built decoded = round_trip(source, params_for(source, method));
        for (size_t position = 0; position < kLength; ++position) {
            // This is false too if a NaN has spread, or changed.
            CHECK(distance(source.kv(), decoded.kv, position, position + 1) < 2 * kHighError);
        }
    }
}

// Makes one position's V as small as an attention sink's, in one layer.
void shrink_v(const state::Kv &kv, size_t layer, size_t position) {
    constexpr uint16_t kOneTenth = 0x2e66;
    const size_t tensor = kv.shape.n_layers() + layer;
    const std::vector<uint16_t> row(kv.shape.tensors[tensor].width(), kOneTenth);
    kv.write(kv.all_of(tensor), position, 1, row.data(), 0);
}

std::set<size_t> exact_positions(const state::Kv &original, const state::Kv &decoded) {
    std::set<size_t> positions;
    for (size_t position = 0; position < original.n_tokens; ++position) {
        if (distance(original, decoded, position, position + 1) == 0) {
            positions.insert(position);
        }
    }
    return positions;
}

TEST(sinks_are_exact_wherever_they_lie) {
    const Synthetic source(600);
    const std::set<size_t> sinks{1, 130, 301, 599};
    for (const size_t position : sinks) {
        shrink_v(source.kv(), 1, position);
        shrink_v(source.kv(), 2, position);
    }
    shrink_v(source.kv(), 2, 200); // one layer alone makes no sink

    for (const Method method : kLossyMethods) {
        EncodeParams params = params_for(source, method);
        const std::set<size_t> first_tokens = params.profile ? std::set<size_t>{0} : std::set<size_t>{0, 1, 2, 3};
        std::set<size_t> expected = sinks;
        expected.insert(first_tokens.begin(), first_tokens.end());
        CHECK(exact_positions(source.kv(), round_trip(source, params).kv) == expected);

        // A save of one or two tokens must find its sinks too.
        Chunks turns;
        for (const uint32_t end : {2, 301, 302, 600}) {
            extend(turns, source, end, params);
        }
        CHECK(exact_positions(source.kv(), source.decode(views_of(turns), params).kv) == expected);

        params.rate_rules.exact_detected_sinks = false;
        CHECK(exact_positions(source.kv(), round_trip(source, params).kv) == first_tokens);
        params.rate_rules.exact_first_tokens = false;
        CHECK(exact_positions(source.kv(), round_trip(source, params).kv).empty());
    }
}

TEST(each_rule_of_rounding_changes_the_bytes_and_needs_nothing_of_the_decoder) {
    const Synthetic source(300);
    EncodeParams params = params_for(source, Method::uncalibrated);
    const Chunks usual = encode_all(source, params);
    RateRules &rules = params.rate_rules;
    for (bool *rule : {&rules.dead_zone, &rules.error_feedback, &rules.tile_means}) {
        *rule = false;
        const Chunks chunks = encode_all(source, params);
        *rule = true;
        CHECK(!have_same_payloads(chunks, usual));
        CHECK(distance(source.kv(), source.decode(views_of(chunks), params).kv, 0, 300) < kHighError);
    }
}

} // namespace
} // namespace kvseq::test
