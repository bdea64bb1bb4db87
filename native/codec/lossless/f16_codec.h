// Codes a matrix of f16 values bit for bit. Each call stands alone: it predicts from nothing outside its own input.
//
// f16_format.h and f16_decoder.cpp are fixed by the format. f16_encoder.cpp makes the free choices: the grid and the
// predictors.
#pragma once

#include "base/bytes.h"

namespace kvseq::codec {

// The rows are contiguous and may have any width. NaN and infinity are kept too.
Bytes encode_f16(const uint16_t *values, size_t rows, size_t width);

// Any bytes are safe to pass; damage may throw KVSEQ_ERR_FORMAT.
void decode_f16(View coded, size_t rows, size_t width, uint16_t *values);

} // namespace kvseq::codec
