// Codes bytes of unknown meaning, such as quantized blocks and recurrent state. Each call stands alone.
#pragma once

#include "base/bytes.h"

namespace kvseq::codec {

// Bytes that lie `period` apart should be alike, as the bytes of an array of floats are at a period of 4. The period is
// at least 1, and one over 64 is taken as 1. The result is at most one byte longer than `data`.
Bytes encode_bytes(View data, size_t period);

// Any bytes are safe to pass; damage may throw KVSEQ_ERR_FORMAT.
void decode_bytes(View coded, uint8_t *data, size_t size);

} // namespace kvseq::codec
