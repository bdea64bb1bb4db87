// Bit-exact coding. Each call stands alone: it predicts from nothing outside its own input.
#pragma once

#include "entropy/residuals.h"

namespace kvseq::codec {

// A matrix of f16 values of any width, NaN and infinity included.
Bytes encode_f16(const uint16_t *values, size_t rows, size_t width);
void decode_f16(View coded, size_t rows, size_t width, uint16_t *values);

// Any bytes, of which those `period` apart are alike.
Bytes encode_bytes(View data, size_t period);
void decode_bytes(View coded, uint8_t *data, size_t size);

} // namespace kvseq::codec
