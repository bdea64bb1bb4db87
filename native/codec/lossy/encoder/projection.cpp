#include "codec/lossy/encoder/projection.h"

#include <algorithm>

namespace kvseq::codec::lossy {

AxisProjection::AxisProjection(const StageModel &model)
    : model_(model), transposed_axes_(kernels::transpose(model.axis_weights())) {}

// Axes of 8 bits are orthogonal only to a few parts in a thousand, and the leading coordinates can be thousands of
// steps. So those are found first, and what a decoder will make of them is taken out before the rest are.
void AxisProjection::apply(Rows<float> vectors, size_t n_rows, Rows<float> coordinates, RowsI16 &rounded) const {
    constexpr size_t kAxesPerLeadingOne = 8;
    const size_t n_axes = model_.joint_width();
    const size_t n_leading = round_up(n_axes / kAxesPerLeadingOne, kernels::kPanelWidth);
    for (size_t row = 0; row < n_rows; ++row) {
        std::fill_n(coordinates[row], n_axes, 0.0F);
    }
    add_coordinates(vectors, n_rows, n_leading, coordinates, rounded);
    subtract_along_axes(coordinates, n_rows, n_leading, vectors, rounded);
    add_coordinates(vectors, n_rows, n_axes, coordinates, rounded);
}

// Adds each vector's coordinates on the first `n_axes` axes to its row of `coordinates`.
void AxisProjection::add_coordinates(Rows<const float> vectors, size_t n_rows, size_t n_axes, Rows<float> coordinates,
                                     RowsI16 &rounded) const {
    const size_t width = model_.joint_width();
    for (size_t row = 0; row < n_rows; ++row) {
        rounded.set(row, vectors[row], width);
    }
    const kernels::WeightsI8 weights{transposed_axes_.data(), width, n_axes, model_.device};
    kernels::Product product = rounded.added_to(coordinates, n_rows, weights);
    product.scales = model_.floats(StageModel::axis_scale);
    kernels::multiply(product);
}

// Takes from each vector the one that has those coordinates on the first `n_axes` axes.
void AxisProjection::subtract_along_axes(Rows<const float> coordinates, size_t n_rows, size_t n_axes,
                                         Rows<float> vectors, RowsI16 &rounded) const {
    const float *axis_scales = model_.floats(StageModel::axis_scale);
    std::vector<float> scaled(n_axes);
    for (size_t row = 0; row < n_rows; ++row) {
        for (size_t axis = 0; axis < n_axes; ++axis) {
            scaled[axis] = -coordinates[row][axis] * axis_scales[axis];
        }
        rounded.set(row, scaled.data(), n_axes);
    }
    kernels::Product product = rounded.added_to(vectors, n_rows, model_.axis_weights());
    product.depth = n_axes;
    kernels::multiply(product);
}

} // namespace kvseq::codec::lossy
