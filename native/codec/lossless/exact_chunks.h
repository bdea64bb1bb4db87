// Codes all of a state's chunks losslessly, without holding the state and its chunks in memory at once.
//
// A state is laid out by tensor, and a .kvsq file by chunk. Both directions work through the tensors in turn, so that
// each can be released or filled as a whole, whatever the order of its cells and even if it is transposed.
#pragma once

#include "base/pages.h"
#include "base/threads.h"
#include "codec/common/chunk.h"
#include "state/kv.h"

namespace kvseq::codec {

// The longest varint, for reserving room for a block.
constexpr size_t kMaxVarintBytes = 10;

// Appends each chunk's payload as a block. The payloads are those that encode() makes at `lossless`.
// `release`, if it is set, gets each tensor once it is coded.
void write_exact_chunks(Writer &out, const state::Kv &kv, Pool &pool, const ReleaseInput &release);

// Decodes lossless chunks that cover `out`. Any payloads are safe to pass.
// `release`, if it is set, gets the sections once they are decoded.
void read_exact_chunks(const Chain &chain, const state::Kv &out, Pool &pool, const ReleaseInput &release);

} // namespace kvseq::codec
