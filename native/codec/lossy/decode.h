// The entry points that read chunks of the three lossy methods. encoder/encode.h has the one that makes them.
// docs/codec.md explains the design.
//
// Frozen: every file directly in this folder is part of the stored format. Chunks on users' disks must decode to the
// same bits for ever. The encoder is free to change, and the build keeps these files from including it.
#pragma once

#include "codec/common/chunk.h"
#include "codec/common/decode_job.h"
#include "codec/common/payload.h"
#include "codec/common/profile.h"

namespace kvseq::codec::lossy {

// Decodes one of Chain::independent_chains(). Chunks that lie before `job.out` only serve as context.
void decode(const Chain &chain, const DecodeJob &job);

// Throws unless every section of the chunk parses and entropy-decodes. `payload` is the chunk's.
void check(const ChunkView &chunk, const Payload &payload, const ProfileSource &profiles);

// Cuts one of the chunk's sections down to the chunk's `used` rows.
Bytes shorten_section(const ChunkView &chunk, Method method, View section);

} // namespace kvseq::codec::lossy
