#include "codec/distance.h"

#include "codec/common/rope.h"
#include "codec/common/values.h"
#include "codec/lossy/sensitivity_transform.h"
#include "state/state.h"

#include <numeric>
#include <optional>

namespace kvseq::codec {
namespace {

// Positions [first, last) as they come back from the codec. Each chunk is coded alone, and without its tokens.
state::Built round_trip(const state::Kv &kv, size_t first, size_t last, const EncodeParams &encode_params, Pool &pool) {
    state::Layout layout;
    layout.shape = kv.shape;
    state::Built decoded = state::build(layout.for_range(0, {}, first, last));
    decoded.kv.converter = kv.converter;

    const Tokens no_tokens;
    const std::vector<ChunkView> no_earlier_chunks;
    const ProfileSource profiles = [&](const Digest &) { return encode_params.profile; };
    for (const ChunkRange &range : cut_into_chunks(first, last)) {
        const std::vector<EncodedChunk> chunks =
            encode(kv, no_tokens, no_earlier_chunks, range.begin, range.used_end(), encode_params, pool);
        decode({chunks.at(0).view()}, no_tokens, decoded.kv, profiles, pool);
    }
    return decoded;
}

double squared_distance(const std::vector<float> &a, const std::vector<float> &b) {
    double sum = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        const float difference = a[i] - b[i];
        sum += difference * difference;
    }
    return sum;
}

} // namespace

double relative_error(const state::Kv &exact, const state::Kv &other, size_t first, size_t last,
                      const EncodeParams &encode_params, Pool &pool) {
    const state::Built decoded = round_trip(exact, first, last, encode_params, pool);
    const Profile *profile = encode_params.profile.get();
    const Geometry &geometry = profile ? profile->geometry : encode_params.geometry;
    const size_t count = last - first;
    const Rope rope(geometry.frequencies, first, count, pool);

    std::vector<double> ratios(geometry.n_stages());
    pool.each(ratios.size(), [&](size_t stage) {
        const Slice slice = geometry.slice(stage);
        std::optional<lossy::SensitivityTransform> transform;
        if (profile) {
            transform.emplace(profile->stages[stage], slice);
        }
        const auto read_transformed = [&](const state::Kv &kv) {
            std::vector<float> values(count * slice.width());
            const Rows<float> rows{values.data(), slice.width()};
            read_values(kv, slice, first, count, rows);
            if (!transform) {
                return values; // RoPE is a rotation, so undoing it would change no distance
            }
            rope.undo(slice, first, count, rows);
            std::vector<float> transformed(values.size());
            transform->apply(rows, count, {transformed.data(), slice.width()});
            return transformed;
        };

        constexpr double kMinCodecError = 1e-30; // the codec may have kept every row exactly
        const std::vector<float> truth = read_transformed(exact);
        const double codec_error = kMinCodecError + squared_distance(read_transformed(decoded.kv), truth);
        ratios[stage] = squared_distance(read_transformed(other), truth) / codec_error;
    });
    return std::accumulate(ratios.begin(), ratios.end(), 0.0) / static_cast<double>(ratios.size());
}

} // namespace kvseq::codec
