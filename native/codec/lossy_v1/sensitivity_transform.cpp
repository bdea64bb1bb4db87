#include "codec/lossy_v1/sensitivity_transform.h"

#include "base/cpu.h"

#include <algorithm>

namespace kvseq::codec {

Weighing::Weighing(const StageModel &model, const Slice &slice) : mean_(model.floats(StageModel::mean)), slice_(slice) {
    for (size_t part = 0; part < slice.n_parts(); ++part) {
        const kernels::WeightsI8 basis = model.basis_weights(slice, part);
        const float *scales = model.floats(StageModel::basis_scale) + slice.part_offset(part);
        const size_t n = basis.inputs;
        std::vector<float> inverse(n * n), transposed(n * n);
        vectorized([&] { // forward substitution, a row at a time
            for (size_t i = 0; i < n; ++i) {
                float *__restrict row = &inverse[i * n];
                const float diagonal = basis.at(i, i);
                for (size_t k = 0; k < i; ++k) {
                    const float factor = static_cast<float>(basis.at(i, k)) / diagonal, *above = &inverse[k * n];
                    for (size_t j = 0; j < round_up(k + 1, 8); ++j) {
                        row[j] -= factor * above[j];
                    }
                }
                row[i] = 1 / (diagonal * scales[i]);
                for (size_t j = 0; j <= i; ++j) {
                    transposed[j * n + i] = row[j];
                }
            }
        });
        inverses_.push_back(std::move(transposed));
    }
}

void Weighing::apply(Rows<float> values, size_t count, Rows<float> out) const {
    vectorized([&, width = slice_.width()] {
        for (size_t t = 0; t < count; ++t) {
            for (size_t c = 0; c < width; ++c) {
                values[t][c] -= mean_[c];
            }
            std::fill_n(out[t], width, 0.0F);
        }
    });
    for (size_t part = 0; part < slice_.n_parts(); ++part) {
        const size_t n = slice_.part_size(part), offset = slice_.part_offset(part);
        for (size_t j = 0; j < n; j += 16) { // an output depends on no later input
            kernels::multiply_floats(values.at(0, offset), false, {&inverses_[part][j], n}, out.at(0, offset + j),
                                     count, 16, j + 16);
        }
    }
}

} // namespace kvseq::codec
