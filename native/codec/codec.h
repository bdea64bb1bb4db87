// Ranges of a sequence's KV <-> chunks.
#pragma once

#include "base/level.h"
#include "base/threads.h"
#include "codec/common/chunk.h"
#include "codec/common/side_information.h"

namespace kvseq::codec {

struct EncodeParams {
    Level level = Level::lossless;
    std::shared_ptr<const Profile> profile;            // may be null
    float step = 0;                                    // with a profile
    Geometry geometry;                                 // without one
    std::shared_ptr<const DeltaReference> base;        // code a delta from this, where it aligns
    const SideInformation *side_information = nullptr; // needs a profile
    // Rising positions: the first that this save codes, and then each from which the sequence is likely to go on.
    std::vector<uint32_t> ends;
    std::function<Geometry(const state::Shape &)> window_geometry; // if a sliding window is to be coded too

    // Lossy levels fall back on lossless where they cannot read the state.
    bool is_lossy(const state::Kv &kv) const;
};

// Throws KVSEQ_ERR_PROFILE if it has no such profile.
using ProfileSource = std::function<std::shared_ptr<const Profile>(const Digest &)>;

struct EncodedChunk {
    uint32_t begin = 0, count = 0;
    Bytes payload;

    ChunkView view() const { return {begin, count, count, payload}; }
};

// Codes positions from `begin` up to `end` or the segment's end, whichever is first. `earlier` are the
// stored chunks that lead up to `begin`; those of its segment are enough. `tokens` may be empty.
// Throws KVSEQ_ERR_CANCELLED soon after `*stop` becomes true.
std::vector<EncodedChunk> encode(const state::Kv &kv, const Tokens &tokens, const std::vector<ChunkView> &earlier,
                                 uint32_t begin, uint32_t end, const EncodeParams &encode_params, Pool &pool,
                                 const std::atomic<bool> *stop = nullptr);

// The chunks follow one another from the start of a segment, and `out` starts where one of them does: those
// before it only serve as history. `hint` is what they were coded with. Any payloads are safe to pass.
void decode(const std::vector<ChunkView> &chunks, const Tokens &tokens, const state::Kv &out,
            const ProfileSource &profiles, Pool &pool, const SideInformation *side_information = nullptr,
            const std::atomic<bool> *stop = nullptr);

// Throws unless all of the chunk's streams decode, to rows of `token_bytes`. It needs no other chunk, so what
// fails here is at fault itself.
void check(const ChunkView &chunk, uint64_t token_bytes, const ProfileSource &profiles);

// The payload of the chunk's `used` tokens alone, which decode exactly as before. Needs no profile.
Bytes shorten(const ChunkView &chunk);

// The profile that a payload needs, or zero.
Digest profile_of(View payload);
bool is_lossless(View payload);

} // namespace kvseq::codec
