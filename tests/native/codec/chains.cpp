// Chunks that predict from other chunks: appended turns, forks, ranges, deltas and very long sequences.
#include "codec/common/rope.h"
#include "coding.h"

namespace kvseq::test {
namespace {

using namespace codec;

TEST(appending_turns_adds_no_error_and_few_bytes) {
    const Synthetic source(1500);
    for (const Method method : kLossyMethods) {
        const EncodeParams params = params_for(source, method);
        Chunks chunks;
        extend(chunks, source, 300, params);
        const state::Built first_turn = source.decode(views_of(chunks), params);
        for (const uint32_t end : {301, 512, 700, 1100, 1500}) {
            extend(chunks, source, end, params);
        }
        const state::Built all_turns = source.decode(views_of(chunks), params);
        CHECK(distance(first_turn.kv, all_turns.kv, 0, 300) == 0);
        CHECK(distance(source.kv(), all_turns.kv, 300, 1500) < kHighError);
        CHECK(coded_size(chunks) < 1.05 * coded_size(encode_all(source, params)));
    }
}

TEST(one_path_may_mix_every_method) {
    constexpr uint32_t kTurnTokens = 150;
    const Synthetic source(6 * kTurnTokens);
    Chunks chunks;
    for (const Method method : {Method::uncalibrated, Method::lossless, Method::calibrated, Method::calibrated_v1,
                                Method::calibrated, Method::calibrated}) {
        extend(chunks, source, end_of(chunks) + kTurnTokens, params_for(source, method));
    }
    const auto first_version = params_for(source, Method::calibrated_v1).profile;
    const auto newest = params_for(source, Method::calibrated).profile;
    const ProfileSource profiles = [&](const Digest &id) { return id == newest->id ? newest : first_version; };
    const state::Built decoded = state::build(source.layout);
    Pool pool(2);
    decode(views_of(chunks), source.tokens(), decoded.kv, profiles, pool);
    CHECK(distance(source.kv(), decoded.kv, kTurnTokens, 2 * kTurnTokens) == 0);
    CHECK(distance(source.kv(), decoded.kv, 2 * kTurnTokens, 6 * kTurnTokens) < kHighError);
}

TEST(a_fork_survives_the_shortening_of_its_parent) {
    constexpr uint32_t kLength = 700;
    constexpr uint32_t kSharedRows = 77; // of the second chunk
    const Synthetic source(kLength);
    Pool pool(2);
    for (const Method method : kAllMethods) {
        const EncodeParams params = params_for(source, method);
        const Chunks trunk = encode_all(source, params);
        std::vector<ChunkView> path{trunk[0].view(), trunk[1].view()};
        path[1].used = kSharedRows;
        const Chunks branch = encode(source.kv(), source.tokens(), path, path[1].used_end(), kLength, params, pool);
        for (const EncodedChunk &chunk : branch) {
            path.push_back(chunk.view());
        }
        const state::Built before = source.decode(path, params);
        CHECK(distance(source.kv(), before.kv, 0, kLength) < kHighError);

        const Bytes shortened = shorten(path[1]);
        CHECK(shortened.size() < trunk[1].payload.size() / 2);
        path[1].count = kSharedRows;
        path[1].payload = shortened;
        CHECK(distance(before.kv, source.decode(path, params).kv, 0, kLength) == 0);
    }
}

TEST(a_range_decodes_as_it_does_within_the_whole) {
    const Synthetic source(900);
    Pool pool(2);
    for (const Method method : kAllMethods) {
        EncodeParams params = params_for(source, method);
        params.ends = {0, 400, 900}; // so that both the context and the range have step scales
        const Chunks chunks = encode_all(source, params);
        const state::Built whole = source.decode(views_of(chunks), params);

        const state::Built range = state::build(source.layout.for_range(0, {}, 512, 900));
        const ProfileSource profiles = [&](const Digest &) { return params.profile; };
        decode(views_of(chunks), source.tokens(), range.kv, profiles, pool);
        CHECK(distance(whole.kv, range.kv, 512, 900) == 0);
    }
}

TEST(a_shifted_copy_is_a_small_delta) {
    // The edit replaces the first 40 tokens with 30 others.
    const Synthetic source(800);
    Synthetic edited(790);
    std::copy(source.tokens().begin() + 40, source.tokens().end(), edited.layout.head.tokens.begin() + 30);
    Pool pool(2);
    Geometry geometry = source.geometry;
    detect_pairing(geometry, source.kv(), 0, 800, pool);
    move_positions(geometry, source.kv(), 40, edited.kv(), 30, 760, pool);

    for (const Method method : kLossyMethods) {
        EncodeParams params = params_for(source, method);
        const Chunks original = encode_all(source, params);
        auto base = std::make_shared<DeltaReference>();
        base->tokens = source.tokens();
        base->chunks = views_of(original);
        params.base = base;
        const Chunks delta = encode_all(edited, params);
        CHECK(coded_size(delta) < 0.3 * coded_size(original));

        std::vector<ChunkView> path = views_of(delta);
        CHECK(status_of([&] { edited.decode(path, params); }) == KVSEQ_ERR_FORMAT); // it has no base yet
        for (ChunkView &chunk : path) {
            if (Payload::read(chunk.payload).is_delta()) {
                chunk.base = base;
            }
        }
        CHECK(distance(edited.kv(), edited.decode(path, params).kv, 0, 790) < kHighError);
    }
}

double size_of_segment(const Chunks &chunks, size_t first_position) {
    double size = 0;
    for (const EncodedChunk &chunk : chunks) {
        if (segment_of(chunk.begin) == first_position) {
            size += static_cast<double>(chunk.payload.size());
        }
    }
    return size;
}

TEST(nothing_drifts_over_131072_positions) {
    constexpr uint32_t kLength = 131072;
    // The first segment has coarser and finer steps than the others, so the last is compared with the second.
    constexpr uint32_t kSecondSegment = kSegmentTokens;
    constexpr uint32_t kLastSegment = kLength - kSegmentTokens;
    const Synthetic source(kLength, kSmallShape);
    for (const Method method : kLossyMethods) {
        const EncodeParams params = params_for(source, method);
        const Chunks chunks = encode_all(source, params);
        const state::Built decoded = source.decode(views_of(chunks), params);
        const double early_error = distance(source.kv(), decoded.kv, kSecondSegment, kSecondSegment + kSegmentTokens);
        const double late_error = distance(source.kv(), decoded.kv, kLastSegment, kLength);
        CHECK(early_error < kHighError);
        CHECK(late_error < 1.02 * early_error);
        // Were RoPE undone less well late on, K would be harder to predict.
        CHECK(size_of_segment(chunks, kLastSegment) < 1.01 * size_of_segment(chunks, kSecondSegment));
    }
}

TEST(undoing_rope_saves_bytes) {
    const Synthetic source(512);
    EncodeParams params = params_for(source, Method::uncalibrated);
    const double with_rope_undone = coded_size(encode_all(source, params));
    params.geometry.frequencies.clear();
    CHECK(with_rope_undone < 0.93 * coded_size(encode_all(source, params)));
}

// Gives the first stage a residual of hundreds of steps on its first axis, which leans towards the others by `lean`.
EncodeParams with_large_first_residual(const Synthetic &source, int8_t lean) {
    EncodeParams params = params_for(source, Method::calibrated);
    const auto profile = std::make_shared<Profile>(*params.profile);
    StageModel &model = profile->stages[0];
    const Slice slice = profile->geometry.slice(0);
    const size_t n_joint = model.joint_width();

    std::vector<int8_t> axes(model.bytes(StageModel::axes), model.bytes(StageModel::axes) + n_joint * n_joint);
    size_t large_value = 0;
    for (size_t value = 0; value < n_joint; ++value) {
        int8_t &weight = axes[kernels::WeightsI8::place(n_joint, value, /*input=*/0)];
        large_value = weight != 0 ? value : large_value;
        weight = weight != 0 ? weight : lean;
    }
    model.parts[StageModel::axes] = profile->keep(std::move(axes));

    const size_t column = model.column_in_heads(slice.width() - n_joint) + large_value;
    const size_t head = column / slice.head_k;
    std::vector<float> mean(model.floats(StageModel::mean), model.floats(StageModel::mean) + slice.width());
    for (size_t c = 0; c < slice.head_k; ++c) {
        mean[head * slice.head_k + c] +=
            0.5F * static_cast<float>(model.basis_weights(slice, head).at(c, column % slice.head_k));
    }
    model.parts[StageModel::mean] = profile->keep(std::move(mean));
    params.profile = profile;
    return params;
}

TEST(axes_that_are_not_quite_orthogonal_add_little_error) {
    const Synthetic source(256);
    const auto error_with = [&](int8_t lean) {
        EncodeParams params = with_large_first_residual(source, lean);
        params.rate_rules.exact_outliers = false; // These two would hide some of it.
        params.rate_rules.tile_means = false;
        return distance(source.kv(), round_trip(source, params).kv, 0, 256);
    };
    CHECK(error_with(1) < 1.2 * error_with(0)); // What is left goes with the square of the lean.
}

} // namespace
} // namespace kvseq::test
