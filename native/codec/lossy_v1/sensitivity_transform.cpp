#include "codec/lossy_v1/sensitivity_transform.h"

#include "base/cpu.h"
#include "kernels/gemm.h"

#include <algorithm>

namespace kvseq::codec::lossy_v1 {
namespace {

// Inverts a lower-triangular matrix whose rows are multiplied by `scales`, by forward substitution.
// Returns the inverse transposed.
std::vector<float> invert_basis(const kernels::WeightsI8 &basis, const float *scales) {
    constexpr size_t kVectorLanes = 8; // running on into the zeros above the diagonal saves a scalar tail
    const size_t size = basis.inputs;
    std::vector<float> inverse(size * size);
    std::vector<float> transposed(size * size);
    vectorized([&] {
        for (size_t i = 0; i < size; ++i) {
            float *__restrict row = &inverse[i * size];
            const float diagonal = basis.at(i, i);
            for (size_t k = 0; k < i; ++k) {
                const float factor = static_cast<float>(basis.at(i, k)) / diagonal;
                const float *earlier_row = &inverse[k * size];
                for (size_t j = 0; j < round_up(k + 1, kVectorLanes); ++j) {
                    row[j] -= factor * earlier_row[j];
                }
            }
            row[i] = 1 / (diagonal * scales[i]);
            for (size_t j = 0; j <= i; ++j) {
                transposed[j * size + i] = row[j];
            }
        }
    });
    return transposed;
}

} // namespace

SensitivityTransform::SensitivityTransform(const StageModel &model, const Slice &slice)
    : mean_(model.floats(StageModel::mean)), slice_(slice) {
    for (size_t part = 0; part < slice.n_parts(); ++part) {
        const float *scales = model.floats(StageModel::basis_scale) + slice.part_offset(part);
        inverses_.push_back(invert_basis(model.basis_weights(slice, part), scales));
    }
}

void SensitivityTransform::apply(Rows<float> values, size_t count, Rows<float> out) const {
    vectorized([=, mean = mean_, width = slice_.width()] {
        for (size_t row = 0; row < count; ++row) {
            for (size_t c = 0; c < width; ++c) {
                values[row][c] -= mean[c];
            }
            std::fill_n(out[row], width, 0.0F);
        }
    });

    // The inverse is triangular too, so each block of outputs needs only the inputs up to its own end.
    constexpr size_t kBlockOutputs = 16;
    constexpr bool kValuesAreTransposed = false;
    for (size_t part = 0; part < slice_.n_parts(); ++part) {
        const size_t size = slice_.part_size(part);
        const size_t offset = slice_.part_offset(part);
        const Rows<const float> inverse{inverses_[part].data(), size};
        for (size_t output = 0; output < size; output += kBlockOutputs) {
            const size_t n_inputs = output + kBlockOutputs;
            kernels::multiply_floats(values.at(0, offset), kValuesAreTransposed, inverse.at(0, output),
                                     out.at(0, offset + output), count, kBlockOutputs, n_inputs);
        }
    }
}

} // namespace kvseq::codec::lossy_v1
