#include "codec/common/side_information.h"

namespace kvseq::codec {

Slice draft_slice(const Geometry &geometry, const Geometry &draft, size_t stage) {
    return draft.slice((2 * stage + 1) * draft.n_stages() / (2 * geometry.n_stages()));
}

void quantize_draft_rows(const state::Kv &draft, const Slice &slice, const Rope &rope, const StageModel &model,
                         size_t first, size_t count, Rows<uint8_t> out, float *units) {
    const size_t width = slice.width();
    std::vector<float> values(count * width);
    const Rows<float> rows{values.data(), width};
    read_values(draft, slice, first, count, rows);
    rope.undo(slice, first, count, rows);
    const float *mean = model.floats(StageModel::draft_norm), *inverse = mean + width;
    for (size_t t = 0; t < count; ++t) {
        for (size_t c = 0; c < width; ++c) {
            rows[t][c] = (rows[t][c] - mean[c]) * inverse[c];
        }
        units[t] = kernels::quantize_row_i7(rows[t], out[t], width);
    }
}

} // namespace kvseq::codec
