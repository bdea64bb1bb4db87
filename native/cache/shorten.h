// Cuts a stored chunk short, when the tokens after some position are removed, or must not be published.
#pragma once

#include "cache/raw_chunk.h"
#include "codec/codec.h"
#include "store/record.h"

namespace kvseq {

// The payload of a chunk's first `n_tokens` alone: a store::ShortenPayload.
inline Bytes shorten_chunk(const store::Record &record, uint32_t n_tokens) {
    if (record.payload.empty()) {
        return {}; // a `replay` chunk
    }
    if (record.header.coding == store::Coding::raw) {
        return RawChunk::read(record).shortened(n_tokens);
    }
    const auto n_stored = static_cast<uint32_t>(record.header.tokens.size());
    return codec::shorten({record.header.begin, /*count=*/n_stored, /*used=*/n_tokens, record.payload});
}

} // namespace kvseq
