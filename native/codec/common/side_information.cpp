#include "codec/common/side_information.h"

#include "codec/common/values.h"
#include "kernels/gemm_i7.h"

#include <vector>

namespace kvseq::codec {

void check_side_information(const SideInformation *side_information, const Profile *profile, size_t begin, size_t end) {
    const bool needs_draft_kv = profile && !profile->draft.layers.empty();
    const bool has_draft_kv = side_information && side_information->kind == SideInformation::Kind::draft;
    require_valid(needs_draft_kv == has_draft_kv, "a profile was made for another predictor");
    if (!side_information) {
        return;
    }
    require_valid(profile != nullptr, "a chunk that has no profile cannot use a predictor");
    const state::Kv &kv = side_information->kv;
    const Geometry &geometry = has_draft_kv ? profile->draft : profile->geometry;
    require_valid(geometry.fits(kv) && kv.begin <= begin && kv.end() >= end, "a predictor's state is of another shape");
}

Slice draft_slice(const Geometry &geometry, const Geometry &draft_geometry, size_t stage) {
    // The middle of the stage lies at depth (stage + 1/2) / n_stages.
    return draft_geometry.slice((2 * stage + 1) * draft_geometry.n_stages() / (2 * geometry.n_stages()));
}

void quantize_draft_rows(const state::Kv &draft_kv, const Slice &slice, const Rope &rope, const StageModel &model,
                         size_t first, size_t count, Rows<uint8_t> out, float *units) {
    const size_t width = slice.width();
    std::vector<float> values(count * width);
    const Rows<float> rows{values.data(), width};
    read_values(draft_kv, slice, first, count, rows);
    rope.undo(slice, first, count, rows);

    const float *means = model.floats(StageModel::draft_norm);
    const float *inverse_deviations = means + width;
    for (size_t row = 0; row < count; ++row) {
        for (size_t c = 0; c < width; ++c) {
            rows[row][c] = (rows[row][c] - means[c]) * inverse_deviations[c];
        }
        units[row] = kernels::quantize_row_i7(rows[row], out[row], width);
    }
}

} // namespace kvseq::codec
