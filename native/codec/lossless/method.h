// The entry points of Method::lossless. A chunk has one section for each tensor, and depends on no other chunk.
#pragma once

#include "codec/common/chunk.h"
#include "codec/common/decode_job.h"
#include "codec/common/encode_job.h"
#include "codec/common/payload.h"

#include <vector>

namespace kvseq::codec::lossless {

std::vector<EncodedChunk> encode(const EncodeJob &job);

// Decodes those of the chain's chunks that lie in `job.out`.
void decode(const Chain &chain, const DecodeJob &job);

// Throws unless every section of the chunk decodes, to rows of `token_bytes` in all. `payload` is the chunk's.
void check(const ChunkView &chunk, const Payload &payload, uint64_t token_bytes);

// Cuts one of the chunk's sections down to the chunk's `used` rows.
Bytes shorten_section(const ChunkView &chunk, View section);

} // namespace kvseq::codec::lossless
