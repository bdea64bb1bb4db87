// The inner loops for each instruction set. The scalar ones, in gemm.cpp, gemm_i7.cpp and f16.cpp, define the results.
//
// A microkernel multiplies a few rows of inputs by one panel of weights. It keeps that tile of sums in registers from
// the first input to the last. `depth`, the number of inputs, is a multiple of 16.
#pragma once

#include "base/cpu.h"
#include "kernels/gemm.h"

#include <array>

namespace kvseq::kernels {

// The rows in a tile. A row's sums take two of AVX2's 16 registers, and these leave just enough for the operands.
constexpr size_t kI16TileRows = 6;
constexpr size_t kI7TileRows = 4;

using PanelSums = std::array<int32_t, kPanelWidth>;

// A 16-bit microkernel fills the first `rows` rows of `sums`, which are aligned to 32 bytes, and may put anything in
// the others. Its panel has been widened to 16 bits, and is aligned to 64 bytes.
using I16Tile = std::array<PanelSums, kI16TileRows>;
using I16Microkernel = void(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, I16Tile &sums);

// A 7-bit microkernel multiplies the inputs as they are stored, with their bias.
using I7Rows = std::array<const uint8_t *, kI7TileRows>;
using I7Tile = std::array<PanelSums, kI7TileRows>;
using I7Microkernel = void(const I7Rows &rows, const int8_t *panel, size_t depth, I7Tile &sums);

constexpr float kMaxF16 = 65504;

// Whether a row of this magnitude can be quantized. Within these limits a unit and its inverse are ordinary floats.
// NaN fails both comparisons.
inline bool is_quantizable(float magnitude) { return magnitude > 1e-20F && magnitude < 1e30F; }

// The conversions do whole vectors only, and return how many values they did.
#if KVSEQ_X86
void microkernel_i16_avx2(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, I16Tile &sums);
void microkernel_i16_avx512(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, I16Tile &sums);
void microkernel_i7_avx2(const I7Rows &rows, const int8_t *panel, size_t depth, I7Tile &sums);
void microkernel_i7_avx512(const I7Rows &rows, const int8_t *panel, size_t depth, I7Tile &sums);
size_t f16_to_f32_avx2(const uint16_t *from, float *to, size_t count);
size_t f32_to_f16_avx2(const float *from, uint16_t *to, size_t count);
#elif KVSEQ_ARM
void microkernel_i16_neon(Rows<const int16_t> in, size_t rows, const int16_t *panel, size_t depth, I16Tile &sums);
void microkernel_i7_neon(const I7Rows &rows, const int8_t *panel, size_t depth, I7Tile &sums);
size_t f16_to_f32_neon(const uint16_t *from, float *to, size_t count);
size_t f32_to_f16_neon(const float *from, uint16_t *to, size_t count);
#endif

} // namespace kvseq::kernels
