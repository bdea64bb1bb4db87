// What codec::encode() passes to a method's encoder, and what it gets back.
#pragma once

#include "base/threads.h"
#include "codec/common/chunk.h"
#include "codec/common/encode_params.h"
#include "state/kv.h"

#include <atomic>
#include <vector>

namespace kvseq::codec {

// The fields are the arguments of codec::encode(), except that positions [begin, end) lie within one segment.
struct EncodeJob {
    const state::Kv &kv;
    const Tokens &tokens;
    const std::vector<ChunkView> &earlier;
    uint32_t begin;
    uint32_t end;
    const EncodeParams &params;
    Pool &pool;
    const std::atomic<bool> *stop;
};

struct LossyResult {
    std::vector<EncodedChunk> chunks;
    // Asks the caller to code the range losslessly too, and to keep whichever is smaller.
    bool try_lossless = false;
};

} // namespace kvseq::codec
