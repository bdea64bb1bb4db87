// The fixed family of distributions that residuals are coded under: Student's t, through the
// quantizer's dead zone, at four tail weights and 64 scales a quarter of an octave apart.
#pragma once

#include "entropy/rans/rans.h"

namespace kvseq::entropy {

constexpr int kClasses = 64;
constexpr size_t kTails = 4;

// A value v becomes the symbol ((v + half) >> shift) + kZeroSymbol, and `shift` raw bits.
constexpr int kZeroSymbol = 7, kEscapeSymbol = 15;
constexpr int shift_of(int scale_class) { return scale_class < 16 ? 0 : scale_class / 4 - 4; }

// kClasses tables.
const rans::Table *tables_for(size_t tail);

} // namespace kvseq::entropy
