// The fixed family of distributions that residuals are coded under: Student's t, seen through the quantizer's dead
// zone, at four tail weights and 64 scales. docs/format.md fixes all of it, under "Residuals".
#pragma once

#include "entropy/rans/rans.h"

namespace kvseq::entropy {

// Scale class c is for values whose mean magnitude, before quantization, is about 2^(c / 4 - 4).
constexpr int kClasses = 64;
constexpr int kClassesPerOctave = 4;
constexpr int kOctavesBelowOne = 4;

// Tail 0 is the heaviest, and the last is close to a normal distribution.
constexpr size_t kTails = 4;

// A value v becomes the symbol ((v + rounding_bias(shift)) >> shift) + kZeroSymbol, and `shift` raw bits. Symbols 0 to
// 14 thus stand for -7 to 7, and anything further out is an escape.
constexpr int kZeroSymbol = 7;
constexpr int kEscapeSymbol = 15;

// Gives the number of raw bits under a class, which keeps its symbols' mean magnitude below 2.
constexpr int shift_of(int scale_class) {
    return scale_class < kOctavesBelowOne * kClassesPerOctave ? 0 : scale_class / kClassesPerOctave - kOctavesBelowOne;
}

// Gives half of 2^shift, rounded down, which centres the zero symbol on zero.
constexpr int rounding_bias(int shift) { return (1 << shift) >> 1; }

// Gives a tail's kClasses tables. They are built on first use and never freed. Any thread may call this.
const rans::Table *tables_for(size_t tail);

} // namespace kvseq::entropy
