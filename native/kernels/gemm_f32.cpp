// The product of float matrices. Each sum is taken in the same order whatever the width of the CPU's vectors, so the
// result does not depend on the instruction set.
#include "base/cpu.h"
#include "kernels/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kvseq::kernels {
namespace {

// A row of a panel is two of these vectors. They are moved by memcpy, since the matrices need not be aligned.
constexpr size_t kVectorFloats = kPanelWidth / 2;
using FloatVector = float __attribute__((vector_size(kVectorFloats * sizeof(float))));

// Six rows of sums take 12 of AVX2's 16 registers.
constexpr size_t kF32TileRows = 6;
// The sums are taken this many terms at a time, which keeps a panel and a tile's inputs in the first-level cache.
constexpr size_t kBlockDepth = 128;

// A matrix that may be stored by rows or by columns.
struct StridedMatrix {
    const float *data;
    size_t row_stride;
    size_t column_stride;

    StridedMatrix from(size_t row, size_t column) const {
        return {data + row * row_stride + column * column_stride, row_stride, column_stride};
    }
    float at(size_t row, size_t column) const { return data[row * row_stride + column * column_stride]; }
};

void add_to(float *out, const FloatVector &addend) {
    FloatVector sum;
    std::memcpy(&sum, out, sizeof sum);
    sum += addend;
    std::memcpy(out, &sum, sizeof sum);
}

// Adds the product of the first NRows rows of `a` and a panel of `depth` rows to `c`.
template <size_t NRows> void add_tile(StridedMatrix a, const float *panel, size_t depth, Rows<float> c) {
    FloatVector left_sums[NRows] = {};
    FloatVector right_sums[NRows] = {};
    for (size_t p = 0; p < depth; ++p) {
        FloatVector left;
        FloatVector right;
        std::memcpy(&left, panel + p * kPanelWidth, sizeof left);
        std::memcpy(&right, panel + p * kPanelWidth + kVectorFloats, sizeof right);
#pragma GCC unroll 6
        for (size_t row = 0; row < NRows; ++row) {
            const float value = a.at(row, p);
            left_sums[row] += left * value;
            right_sums[row] += right * value;
        }
    }
#pragma GCC unroll 6
    for (size_t row = 0; row < NRows; ++row) {
        add_to(c[row], left_sums[row]);
        add_to(c[row] + kVectorFloats, right_sums[row]);
    }
}

// Adds the product of `n_rows` rows of `a` and a panel to `c`, in the largest tiles that fit.
void add_panel_product(StridedMatrix a, size_t n_rows, const float *panel, size_t depth, Rows<float> c) {
    size_t row = 0;
    for (; row + kF32TileRows <= n_rows; row += kF32TileRows) {
        add_tile<kF32TileRows>(a.from(row, 0), panel, depth, c.at(row));
    }
    for (; row + 2 <= n_rows; row += 2) {
        add_tile<2>(a.from(row, 0), panel, depth, c.at(row));
    }
    if (row < n_rows) {
        add_tile<1>(a.from(row, 0), panel, depth, c.at(row));
    }
}

} // namespace

void multiply_floats(Rows<const float> a, bool transposed, Rows<const float> b, Rows<float> c, size_t m, size_t n,
                     size_t k) {
    const StridedMatrix left = transposed ? StridedMatrix{a.data, 1, a.stride} : StridedMatrix{a.data, a.stride, 1};
    vectorized([&] {
        alignas(32) std::array<float, kBlockDepth * kPanelWidth> panel;
        for (size_t first_term = 0; first_term < k; first_term += kBlockDepth) {
            const size_t depth = std::min(kBlockDepth, k - first_term);
            for (size_t column = 0; column < n; column += kPanelWidth) {
                for (size_t p = 0; p < depth; ++p) {
                    std::copy_n(b[first_term + p] + column, kPanelWidth, &panel[p * kPanelWidth]);
                }
                add_panel_product(left.from(0, first_term), m, panel.data(), depth, c.at(0, column));
            }
        }
    });
}

} // namespace kvseq::kernels
