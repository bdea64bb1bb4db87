#include "bench.h"
#include "fixtures/native/synthetic.h"

#include <sys/resource.h>

namespace kvseq::bench {
namespace {

double peak_bytes() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
    return static_cast<double>(usage.ru_maxrss);
#else
    return 1024 * static_cast<double>(usage.ru_maxrss);
#endif
}

} // namespace

Json growth(uint32_t n_tokens, Level level) {
    // Prediction starts afresh with each segment, so copies of one gain nothing from one another.
    const uint32_t period = std::min(n_tokens, codec::kSegmentTokens);
    auto sample = std::make_unique<const test::Synthetic>(period, false, 32, 8, 128);
    codec::EncodeParams encode_params =
        sample->encode_params(level, true, codec::ProfileDims::for_model(sample->geometry, 8'030'000'000));
    encode_params.step = 0.6F; // about a real model's rate
    state::Layout layout = sample->layout;
    layout.n_tokens = n_tokens;
    put(&layout.head.lead[8], n_tokens);
    layout.head.tokens.resize(n_tokens);
    state::Built whole = state::build(layout);
    for (state::Kv part = sample->built.kv; part.begin < n_tokens; part.begin += period) {
        const uint32_t end = std::min(part.end(), n_tokens);
        whole.kv.copy_from(part, part.begin, end);
        std::copy_n(sample->tokens().begin(), end - part.begin, &layout.head.tokens[part.begin]);
    }
    std::memcpy(&whole.bytes[layout.head.lead.size()], layout.head.tokens.data(), n_tokens * sizeof(int32_t));
    sample.reset();

    Pool pool(0);
    const Stopwatch packing;
    const Bytes packed = codec::pack(whole.bytes.view(), state::parse(whole.bytes.view()), {}, encode_params, pool);
    const double pack_seconds = packing.seconds(), raw = static_cast<double>(whole.bytes.size());
    const Digest original = digest(whole.bytes.view());
    whole = {};
    const Stopwatch unpacking;
    const Buffer<uint8_t> restored = codec::unpack(
        codec::Container::read(packed), [&](const Digest &) { return encode_params.profile; }, nullptr, pool);
    const double unpack_seconds = unpacking.seconds();
    CHECK((digest(restored.view()) == original) == (level == Level::lossless));
    return {{{"level", name_of(level)},
             {"tokens", n_tokens},
             {"raw GiB", raw / 0x1p30},
             {"bits per value", 16 * static_cast<double>(packed.size()) / raw},
             {"compress s", pack_seconds},
             {"decompress s", unpack_seconds},
             {"peak memory GiB", peak_bytes() / 0x1p30}}};
}

} // namespace kvseq::bench
