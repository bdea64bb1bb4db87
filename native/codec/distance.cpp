#include "codec/distance.h"

#include "codec/lossy_v1/sensitivity_transform.h"
#include "state/state.h"

#include <numeric>

namespace kvseq::codec {

double relative_error(const state::Kv &exact, const state::Kv &other, size_t first, size_t last,
                      const EncodeParams &encode_params, Pool &pool) {
    state::Layout layout;
    layout.shape = exact.shape;
    state::Built coded = state::build(layout.for_range(0, {}, first, last));
    coded.kv.converter = exact.converter;
    for (size_t at = first; at < last;) {
        for (const EncodedChunk &chunk :
             encode(exact, {}, {}, at, std::min(last, round_up(at + 1, kChunkTokens)), encode_params, pool)) {
            decode({chunk.view()}, {}, coded.kv, [&](const Digest &) { return encode_params.profile; }, pool);
            at += chunk.count;
        }
    }

    const Geometry &geometry = encode_params.profile ? encode_params.profile->geometry : encode_params.geometry;
    const size_t count = last - first;
    const Rope rope(geometry.frequencies, first, count, pool);
    std::vector<double> ratios(geometry.n_stages());
    pool.each(ratios.size(), [&](size_t stage) {
        const Slice slice = geometry.slice(stage);
        const auto weighing =
            encode_params.profile ? std::optional(Weighing(encode_params.profile->stages[stage], slice)) : std::nullopt;
        const auto weighed = [&](const state::Kv &kv) {
            std::vector<float> values(count * slice.width()), out = values;
            read_values(kv, slice, first, count, {values.data(), slice.width()});
            if (!weighing) {
                return values;
            }
            rope.undo(slice, first, count, {values.data(), slice.width()});
            weighing->apply({values.data(), slice.width()}, count, {out.data(), slice.width()});
            return out;
        };
        const std::vector<float> truth = weighed(exact), found = weighed(other), rounded = weighed(coded.kv);
        double error = 0, usual = 1e-30;
        for (size_t i = 0; i < truth.size(); ++i) {
            error += (found[i] - truth[i]) * (found[i] - truth[i]);
            usual += (rounded[i] - truth[i]) * (rounded[i] - truth[i]);
        }
        ratios[stage] = error / usual;
    });
    return std::accumulate(ratios.begin(), ratios.end(), 0.0) / static_cast<double>(ratios.size());
}

} // namespace kvseq::codec
