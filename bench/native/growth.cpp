// The codec's time and memory on a synthetic state with an 8B model's shape.
#include "base/clock.h"
#include "bench.h"
#include "codec/common/profile_dims.h"
#include "fixtures/native/synthetic.h"

#include <algorithm>
#include <sys/resource.h>

namespace kvseq::bench {
namespace {

constexpr double kGibibyte = 1 << 30;

double peak_memory_bytes() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
    return static_cast<double>(usage.ru_maxrss);
#else
    return 1024 * static_cast<double>(usage.ru_maxrss);
#endif
}

// Returns a state of `n_tokens` tokens that repeats the tokens and the KV of `sample`.
state::Built repeat_state(const test::Synthetic &sample, uint32_t n_tokens) {
    constexpr size_t kTokenCountOffset = 8; // A sequence file starts with a magic number and a version.
    const uint32_t period = sample.layout.n_tokens;
    state::Layout layout = sample.layout;
    layout.n_tokens = n_tokens;
    put(&layout.head.before_tokens[kTokenCountOffset], n_tokens);
    layout.head.tokens.resize(n_tokens);
    for (uint32_t position = period; position < n_tokens; ++position) {
        layout.head.tokens[position] = sample.tokens()[position % period];
    }

    state::Built whole = state::build(layout);
    state::Kv copy = sample.built.kv;
    for (uint32_t begin = 0; begin < n_tokens; begin += period) {
        copy.begin = begin;
        whole.kv.copy_from(copy, begin, std::min(begin + period, n_tokens));
    }
    return whole;
}

struct LargeState {
    state::Built built;
    codec::EncodeParams encode_params;
};

LargeState make_8b_state(uint32_t n_tokens, Level level) {
    constexpr uint32_t kLayers = 32;
    constexpr uint32_t kKvHeads = 8;
    constexpr uint32_t kHeadSize = 128;
    constexpr uint64_t kWeights = 8'030'000'000;
    constexpr float kStep = 0.6F; // This gives about a real model's rate.

    // Prediction starts afresh with each segment, so copies of one segment gain nothing from one another.
    const uint32_t n_sample = std::min(n_tokens, codec::kSegmentTokens);
    const test::Synthetic sample(n_sample, {kLayers, kKvHeads, kHeadSize});
    const codec::ProfileDims dims = codec::ProfileDims::for_model(sample.geometry, kWeights);
    codec::EncodeParams encode_params = sample.encode_params(
        level, /*calibrated=*/true, {codec::kNewestProfileVersion, dims.memory, dims.joint, dims.predicts_direct});
    encode_params.step = kStep;
    return {repeat_state(sample, n_tokens), encode_params};
}

} // namespace

Json growth(uint32_t n_tokens, Level level) {
    LargeState large = make_8b_state(n_tokens, level);
    const View raw = large.built.bytes.view();
    const auto raw_bytes = static_cast<double>(raw.size);
    const Digest original = digest(raw);
    Pool pool(0);

    const Stopwatch compressing;
    const Bytes packed = codec::pack(raw, state::parse(raw), {}, large.encode_params, pool);
    const double compress_seconds = compressing.seconds();
    large.built = {}; // The peak must not count both the original and the restored state.

    const auto find_profile = [&](const Digest &) { return large.encode_params.profile; };
    const Stopwatch decompressing;
    const Buffer<uint8_t> restored = codec::unpack(codec::Container::read(packed), find_profile, nullptr, pool);
    const double decompress_seconds = decompressing.seconds();
    const bool is_exact = digest(restored.view()) == original;
    CHECK(is_exact == (level == Level::lossless));

    const Json row = {{"level", name_of(level)},
                      {"tokens", n_tokens},
                      {"raw GiB", raw_bytes / kGibibyte},
                      {"bits per value", 16 * static_cast<double>(packed.size()) / raw_bytes},
                      {"compress s", compress_seconds},
                      {"decompress s", decompress_seconds},
                      {"peak memory GiB", peak_memory_bytes() / kGibibyte}};
    return Json::array({row});
}

} // namespace kvseq::bench
