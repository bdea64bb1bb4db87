// What the codec's tests share: the methods, and coding a synthetic state with each.
#pragma once

#include "codec/codec.h"
#include "fixtures/native/synthetic.h"

#include <array>
#include <vector>

namespace kvseq::test {

using Chunks = std::vector<codec::EncodedChunk>;

inline constexpr std::array kLossyMethods{codec::Method::uncalibrated, codec::Method::calibrated_v1,
                                          codec::Method::calibrated};
inline constexpr std::array kAllMethods{codec::Method::lossless, codec::Method::uncalibrated,
                                        codec::Method::calibrated_v1, codec::Method::calibrated};

// A bound on the root-mean-square error at `high`. The methods' steps are about 0.15 or less on a synthetic state, and
// uniform rounding errs by 0.29 of a step.
constexpr double kHighError = 0.055;

inline codec::EncodeParams params_for(const Synthetic &source, codec::Method method, Level lossy_level = Level::high) {
    const Level level = method == codec::Method::lossless ? Level::lossless : lossy_level;
    SyntheticMaps maps;
    maps.version = method == codec::Method::calibrated_v1 ? 1 : codec::kNewestProfileVersion;
    return source.encode_params(level, uses_profile(method), maps);
}

inline uint32_t end_of(const Chunks &chunks) { return chunks.empty() ? 0 : chunks.back().begin + chunks.back().count; }

// Appends chunks up to position `end`, as a save that continues them would.
inline void extend(Chunks &chunks, const Synthetic &source, uint32_t end, const codec::EncodeParams &params,
                   int n_threads = 2) {
    Pool pool(n_threads);
    while (end_of(chunks) < end) {
        Chunks more = codec::encode(source.kv(), source.tokens(), views_of(chunks), end_of(chunks), end, params, pool);
        for (codec::EncodedChunk &chunk : more) {
            chunks.push_back(std::move(chunk));
        }
    }
}

inline Chunks encode_all(const Synthetic &source, const codec::EncodeParams &params, int n_threads = 2) {
    Chunks chunks;
    extend(chunks, source, source.layout.n_tokens, params, n_threads);
    return chunks;
}

inline state::Built round_trip(const Synthetic &source, const codec::EncodeParams &params) {
    return source.decode(views_of(encode_all(source, params)), params);
}

inline double coded_size(const Chunks &chunks) { return static_cast<double>(codec::payload_bytes(chunks)); }

inline bool have_same_payloads(const Chunks &a, const Chunks &b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                      [](const auto &one, const auto &other) { return one.payload == other.payload; });
}

} // namespace kvseq::test
