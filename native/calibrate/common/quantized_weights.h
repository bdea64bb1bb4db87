// A profile's matrices in the form that it stores.
#pragma once

#include "calibrate/algebra/matrix.h"
#include "kernels/gemm_i7.h"

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {

// Matrices that are rounded to integers and laid out for the kernels, with a scale for each output.
struct QuantizedWeights {
    std::vector<int8_t> packed;
    std::vector<float> scales;

    // The matrix has a row for each input and a column for each output.
    void append_i8(const Matrix &matrix) { append<kernels::WeightsI8>(matrix, INT8_MAX); }
    void append_i7(const Matrix &matrix) { append<kernels::WeightsI7>(matrix, kernels::kMaxI7); }

  private:
    template <class Layout> void append(const Matrix &matrix, float max_integer) {
        constexpr float kMinMagnitude = 1e-30F; // so that an output of all zeros still has a scale to divide by
        const size_t start = packed.size();
        packed.resize(start + matrix.values.size());
        for (size_t output = 0; output < matrix.n_columns; ++output) {
            float max_magnitude = kMinMagnitude;
            for (size_t input = 0; input < matrix.n_rows; ++input) {
                max_magnitude = std::max(max_magnitude, std::abs(matrix[input][output]));
            }
            const float scale = max_magnitude / max_integer;
            scales.push_back(scale);
            for (size_t input = 0; input < matrix.n_rows; ++input) {
                packed[start + Layout::place(matrix.n_rows, output, input)] =
                    static_cast<int8_t>(std::lround(matrix[input][output] / scale));
            }
        }
    }
};

} // namespace kvseq::calibrate
