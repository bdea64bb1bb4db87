// All of a state's chunks, lossless. A state is laid out by tensor and a .kvsq file by chunk. Both directions work
// through the tensors in turn, so each can be released, or filled, whatever the order of its cells and even if
// transposed.
#pragma once

#include "base/pages.h"
#include "base/threads.h"
#include "codec/common/chunk.h"
#include "state/kv.h"

namespace kvseq::codec {

constexpr size_t kMostVarintBytes = 10;

// Appends each chunk's payload as a block. The payloads are those that encode() makes at `lossless`.
void write_exact_chunks(Writer &out, const state::Kv &kv, Pool &pool, const ReleaseInput &release);

// The chunks are lossless, and cover `out`. Any payloads are safe to pass.
void read_exact_chunks(const Chain &chunks, const state::Kv &out, Pool &pool, const ReleaseInput &release);

} // namespace kvseq::codec
