#include "kernels/gemm.h"

#include "kernels/device.h"
#include "kernels/microkernels.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kvseq::kernels {
namespace {

uint32_t bits_of(float value) { return load<uint32_t>(&value); }
float float_of(uint32_t bits) { return load<float>(&bits); }

float half_to_float(uint16_t half) {
    const uint32_t code = half & 0x7fff;
    const float finite = code < 1024 ? static_cast<float>(code) * 0x1p-24F : float_of((code << 13) + (112 << 23));
    const uint32_t bits = code >= 0x7c00 ? code << 13 | 0x7f800000 : bits_of(finite);
    return float_of(bits | uint32_t{half & 0x8000U} << 16);
}

uint16_t float_to_half(float value) {
    value = value > -kLargestHalf ? value : -kLargestHalf; // in this order, as the vector code treats NaN
    value = value < kLargestHalf ? value : kLargestHalf;
    const uint32_t bits = bits_of(value), size = bits & 0x7fffffff;
    const uint32_t subnormal = bits_of(float_of(size) + 0.5F) - bits_of(0.5F); // the addition rounds to 2^-24
    const uint32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    return static_cast<uint16_t>((bits >> 16 & 0x8000) | (size < 113 << 23 ? subnormal : normal));
}

void sum_strip_scalar(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums) {
    for (size_t r = 0; r < rows; ++r) {
        std::array<int32_t, kPanel> row{};
        for (size_t k = 0; k < depth; k += 2) {
            for (size_t n = 0; n < kPanel; ++n) {
                row[n] += in[r][k] * panel[k * kPanel + 2 * n] + in[r][k + 1] * panel[k * kPanel + 2 * n + 1];
            }
        }
        sums[r] = row;
    }
}

template <class SumStrip> void multiply_with(const Product &product, const SumStrip &sum_strip) {
    const Product p = product;
    struct alignas(64) Pair { // two inputs' weights, widened
        std::array<int16_t, 2 * kPanel> weights;
    };
    thread_local std::vector<Pair> widened;
    widened.resize(p.depth / 2);
    auto *panel = reinterpret_cast<int16_t *>(widened.data());
    for (size_t first = 0; first < p.weights.outputs; first += kPanel) {
        std::copy_n(p.weights.packed + first * p.weights.inputs, p.depth * kPanel, panel);
        std::array<float, kPanel> scales{};
        for (size_t n = 0; n < kPanel; ++n) {
            scales[n] = p.scales ? p.scales[first + n] : 1;
        }
        for (size_t row = 0; row < p.rows; row += kStrip) {
            const size_t rows = std::min(kStrip, p.rows - row);
            alignas(32) Sums sums;
            sum_strip(p.in.at(row), rows, panel, p.depth, sums);
            for (size_t r = 0; r < rows; ++r) {
                float *__restrict out = p.out[row + r] + first;
                const float unit = p.units[row + r];
                if (!p.accumulate) {
                    std::fill_n(out, kPanel, 0.0F);
                }
#pragma GCC unroll 1
                for (size_t n = 0; n < kPanel; ++n) {
                    out[n] += static_cast<float>(sums[r][n]) * (unit * scales[n]);
                }
            }
        }
    }
}

using Floats = float __attribute__((vector_size(32)));

template <size_t N>
void add_float_strip(const float *a, size_t row_step, size_t depth_step, const float *panel, size_t depth,
                     Rows<float> c) {
    Floats low[N] = {}, high[N] = {};
    for (size_t p = 0; p < depth; ++p) {
        Floats first, second;
        std::memcpy(&first, panel + p * kPanel, sizeof first);
        std::memcpy(&second, panel + p * kPanel + 8, sizeof second);
#pragma GCC unroll 6
        for (size_t r = 0; r < N; ++r) {
            const float value = a[r * row_step + p * depth_step];
            low[r] += first * value;
            high[r] += second * value;
        }
    }
#pragma GCC unroll 6
    for (size_t r = 0; r < N; ++r) {
        Floats old[2];
        std::memcpy(&old[0], c[r], sizeof(Floats));
        std::memcpy(&old[1], c[r] + 8, sizeof(Floats));
        const Floats first = old[0] + low[r], second = old[1] + high[r];
        std::memcpy(c[r], &first, sizeof first);
        std::memcpy(c[r] + 8, &second, sizeof second);
    }
}

} // namespace

void f16_to_f32(const uint16_t *from, float *to, size_t count) {
    size_t i = 0;
#if KVSEQ_X86
    i = isa() >= Isa::avx2 ? halves_to_floats_avx2(from, to, count) : 0;
#elif KVSEQ_ARM
    i = isa() == Isa::neon ? halves_to_floats_neon(from, to, count) : 0;
#endif
    for (; i < count; ++i) {
        to[i] = half_to_float(from[i]);
    }
}

void f32_to_f16(const float *from, uint16_t *to, size_t count) {
    size_t i = 0;
#if KVSEQ_X86
    i = isa() >= Isa::avx2 ? floats_to_halves_avx2(from, to, count) : 0;
#elif KVSEQ_ARM
    i = isa() == Isa::neon ? floats_to_halves_neon(from, to, count) : 0;
#endif
    for (; i < count; ++i) {
        to[i] = float_to_half(from[i]);
    }
}

std::vector<int8_t> WeightsI8::transposed() const {
    std::vector<int8_t> flipped(inputs * outputs);
    for (size_t output = 0; output < outputs; output += 16) {
        for (size_t input = 0; input < inputs; input += 16) {
            const int8_t *from = packed + place(inputs, output, input);
            int8_t *to = &flipped[place(outputs, input, output)];
            for (size_t k = 0; k < 16; k += 2) {
                for (size_t n = 0; n < 16; n += 2) { // 2 by 2 at a time
                    const auto four = load<std::array<int8_t, 4>>(from + k * 16 + n * 2);
                    put(to + n * 16 + k * 2, std::array{four[0], four[2], four[1], four[3]});
                }
            }
        }
    }
    return flipped;
}

float quantize_row_i16(const float *from, int16_t *to, size_t count) {
    float unit = 0;
    vectorized([&, from, to, count] {
        std::array<float, kPanel> sums{};
        for (size_t i = 0; i < count; i += kPanel) {
#pragma GCC unroll 1
            for (size_t n = 0; n < kPanel; ++n) {
                sums[n] += std::abs(from[i + n]);
            }
        }
        for (size_t half = kPanel / 2; half > 0; half /= 2) {
            for (size_t n = 0; n < half; ++n) {
                sums[n] += sums[n + half];
            }
        }
        if (!(sums[0] > 1e-20F && sums[0] < 1e30F)) { // zero, or not a number
            std::fill_n(to, count, 0);
            return;
        }
        // 128 * 16,000,000 leaves room below 2^31 for every value to have been rounded up.
        unit = std::max(largest_magnitude(from, count) / 32767, sums[0] / 16e6F);
        const float inverse = 1 / unit;
        for (size_t i = 0; i < count; ++i) {
            to[i] = static_cast<int16_t>(static_cast<int32_t>(from[i] * inverse + std::copysign(0.5F, from[i])));
        }
    });
    return unit;
}

void multiply(const Product &product) {
    if (multiply_on_device(product)) {
        return;
    }
    auto *sum_strip = sum_strip_scalar;
#if KVSEQ_X86
    sum_strip = isa() == Isa::avx512 ? sum_strip_avx512 : isa() == Isa::avx2 ? sum_strip_avx2 : sum_strip;
#elif KVSEQ_ARM
    sum_strip = isa() == Isa::neon ? sum_strip_neon : sum_strip;
#endif
    vectorized([&] { multiply_with(product, sum_strip); });
}

void multiply_floats(Rows<const float> a, bool transposed, Rows<const float> b, Rows<float> c, size_t m, size_t n,
                     size_t k) {
    constexpr size_t kDepth = 128; // keeps a panel, and a strip of `a`, in the first cache
    const size_t row_step = transposed ? 1 : a.stride, depth_step = transposed ? a.stride : 1;
    vectorized([&] {
        alignas(32) std::array<float, kDepth * kPanel> panel;
        for (size_t p = 0; p < k; p += kDepth) {
            const size_t depth = std::min(kDepth, k - p);
            for (size_t j = 0; j < n; j += kPanel) {
                for (size_t i = 0; i < depth; ++i) {
                    std::copy_n(b[p + i] + j, kPanel, &panel[i * kPanel]);
                }
                size_t i = 0;
                const auto strip = [&] { return a.data + i * row_step + p * depth_step; };
                for (; i + kStrip <= m; i += kStrip) {
                    add_float_strip<kStrip>(strip(), row_step, depth_step, panel.data(), depth, c.at(i, j));
                }
                for (; i + 2 <= m; i += 2) {
                    add_float_strip<2>(strip(), row_step, depth_step, panel.data(), depth, c.at(i, j));
                }
                if (i < m) {
                    add_float_strip<1>(strip(), row_step, depth_step, panel.data(), depth, c.at(i, j));
                }
            }
        }
    });
}

} // namespace kvseq::kernels
