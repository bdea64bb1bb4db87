// The product of float matrices. Each sum is taken in the same order whatever the width of the CPU's vectors, so the
// result does not depend on the instruction set.
#include "base/cpu.h"
#include "kernels/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kvseq::kernels {
namespace {

// A row of a panel is two of the first kind of vector, or one of the second. They are moved by memcpy, since the
// matrices need not be aligned.
using Floats8 = float __attribute__((vector_size(8 * sizeof(float))));
using Floats16 = float __attribute__((vector_size(16 * sizeof(float))));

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

// Adds the product of the first NRows rows of `a` and a panel of `depth` rows to `c`.
template <class Vector, size_t NRows> void add_tile(StridedMatrix a, const float *panel, size_t depth, Rows<float> c) {
    constexpr size_t kLanes = sizeof(Vector) / sizeof(float);
    constexpr size_t kVectors = kPanelWidth / kLanes;
    Vector sums[NRows][kVectors] = {};
    for (size_t p = 0; p < depth; ++p) {
#pragma GCC unroll 6
        for (size_t row = 0; row < NRows; ++row) {
#pragma GCC unroll 2
            for (size_t v = 0; v < kVectors; ++v) {
                Vector weights;
                std::memcpy(&weights, panel + p * kPanelWidth + v * kLanes, sizeof weights);
                sums[row][v] += weights * a.at(row, p);
            }
        }
    }
#pragma GCC unroll 6
    for (size_t row = 0; row < NRows; ++row) {
#pragma GCC unroll 2
        for (size_t v = 0; v < kVectors; ++v) {
            Vector total;
            std::memcpy(&total, c[row] + v * kLanes, sizeof total);
            total += sums[row][v];
            std::memcpy(c[row] + v * kLanes, &total, sizeof total);
        }
    }
}

// Adds the product of `n_rows` rows of `a` and a panel to `c`, in the largest tiles that fit.
template <class Vector>
void add_panel_product(StridedMatrix a, size_t n_rows, const float *panel, size_t depth, Rows<float> c) {
    size_t row = 0;
    for (; row + kF32TileRows <= n_rows; row += kF32TileRows) {
        add_tile<Vector, kF32TileRows>(a.from(row, 0), panel, depth, c.at(row));
    }
    for (; row + 2 <= n_rows; row += 2) {
        add_tile<Vector, 2>(a.from(row, 0), panel, depth, c.at(row));
    }
    if (row < n_rows) {
        add_tile<Vector, 1>(a.from(row, 0), panel, depth, c.at(row));
    }
}

template <class Vector>
void add_product(StridedMatrix a, Rows<const float> b, Rows<float> c, size_t m, size_t n, size_t k) {
    alignas(64) std::array<float, kBlockDepth * kPanelWidth> panel;
    for (size_t first_term = 0; first_term < k; first_term += kBlockDepth) {
        const size_t depth = std::min(kBlockDepth, k - first_term);
        for (size_t column = 0; column < n; column += kPanelWidth) {
            for (size_t p = 0; p < depth; ++p) {
                std::copy_n(b[first_term + p] + column, kPanelWidth, &panel[p * kPanelWidth]);
            }
            add_panel_product<Vector>(a.from(0, first_term), m, panel.data(), depth, c.at(0, column));
        }
    }
}

} // namespace

void multiply_floats(Rows<const float> a, bool transposed, Rows<const float> b, Rows<float> c, size_t m, size_t n,
                     size_t k) {
    const StridedMatrix left = transposed ? StridedMatrix{a.data, 1, a.stride} : StridedMatrix{a.data, a.stride, 1};
#if KVSEQ_X86
    if (isa() == Isa::avx512) {
        compiled_for_avx512([&] { add_product<Floats16>(left, b, c, m, n, k); });
        return;
    }
#endif
    vectorized([&] { add_product<Floats8>(left, b, c, m, n, k); });
}

} // namespace kvseq::kernels
