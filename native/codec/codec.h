// The codec's front door: turns ranges of a sequence's KV into chunks and back, whatever their method.
// docs/codec.md explains how the methods work, and how to add one.
#pragma once

#include "base/threads.h"
#include "codec/common/chunk.h"
#include "codec/common/encode_params.h"
#include "codec/common/profile.h"
#include "codec/common/side_information.h"
#include "state/kv.h"

#include <atomic>
#include <vector>

namespace kvseq::codec {

// Codes the positions from `begin` up to `end` or the end of their segment, whichever comes first.
//
// `earlier` are the stored chunks that lead up to `begin`, of which those in its segment are enough. `tokens` start at
// position 0. They may be empty, at some cost in size. Throws KVSEQ_ERR_CANCELLED soon after `*stop` becomes true.
std::vector<EncodedChunk> encode(const state::Kv &kv, const Tokens &tokens, const std::vector<ChunkView> &earlier,
                                 uint32_t begin, uint32_t end, const EncodeParams &encode_params, Pool &pool,
                                 const std::atomic<bool> *stop = nullptr);

// Decodes chunks that follow one another from the start of a segment.
//
// `out` starts where one of the chunks does, and those before it only serve as context. `tokens` and `side_information`
// must be what the chunks were coded with. Any payloads are safe to pass: damage throws KVSEQ_ERR_FORMAT, or at worst
// gives wrong values. Throws KVSEQ_ERR_CANCELLED soon after `*stop` becomes true.
void decode(const std::vector<ChunkView> &chunks, const Tokens &tokens, const state::Kv &out,
            const ProfileSource &profiles, Pool &pool, const SideInformation *side_information = nullptr,
            const std::atomic<bool> *stop = nullptr);

// Throws unless all of the chunk's streams decode, to rows of the right size. `token_bytes` is the size of one position
// in the cache. This needs no other chunk, so a chunk that fails here is itself at fault.
void check(const ChunkView &chunk, uint64_t token_bytes, const ProfileSource &profiles);

// Returns a payload for the chunk's `used` rows alone, which decode exactly as before. This needs no profile.
Bytes shorten(const ChunkView &chunk);

// The id of the profile that a payload needs, or zero if it needs none.
Digest profile_of(View payload);
bool is_lossless(View payload);

} // namespace kvseq::codec
