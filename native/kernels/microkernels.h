// The inner loops of the matrix products, for each instruction set: a strip of rows by a panel of outputs.
// The scalar ones, in kernels.cpp and coarse.cpp, define the results.
#pragma once

#include "base/cpu.h"
#include "kernels/gemm.h"

#include <array>

namespace kvseq::kernels {

constexpr size_t kPanel = 16;
constexpr size_t kStrip = 6, kCoarseStrip = 4; // as many as leave AVX2 a register for the operands
constexpr float kLargestHalf = 65504;

using Sums = std::array<std::array<int32_t, kPanel>, kStrip>;
using CoarseRows = std::array<const uint8_t *, kCoarseStrip>;
using CoarseSums = std::array<std::array<int32_t, kPanel>, kCoarseStrip>;

// `depth` is a multiple of 16. The conversions return how many values they did, and leave the last few.
#if KVSEQ_X86
void sum_strip_avx2(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums);
void sum_strip_avx512(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums);
void sum_coarse_avx2(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums);
void sum_coarse_avx512(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums);
size_t halves_to_floats_avx2(const uint16_t *from, float *to, size_t count);
size_t floats_to_halves_avx2(const float *from, uint16_t *to, size_t count);
#elif KVSEQ_ARM
void sum_strip_neon(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, Sums &sums);
void sum_coarse_neon(const CoarseRows &strip, const int8_t *panel, size_t depth, CoarseSums &sums);
size_t halves_to_floats_neon(const uint16_t *from, float *to, size_t count);
size_t floats_to_halves_neon(const float *from, uint16_t *to, size_t count);
#endif

} // namespace kvseq::kernels
