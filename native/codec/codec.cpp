// This file only chooses a method and dispatches to it. The switches have no default, so that the compiler points to
// each one that a new Method must be added to.
#include "codec/codec.h"

#include "base/media.h"
#include "codec/lossless/method.h"
#include "codec/lossy/decode.h"
#include "codec/lossy/encoder/encode.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

Method choose_method(const EncodeJob &job) {
    if (!job.params.is_lossy(job.kv)) {
        return Method::lossless;
    }
    return job.params.profile ? job.params.profile->method() : Method::uncalibrated;
}

// Returns the lossy chunks, unless their encoder asks for a comparison and lossless ones are no larger.
std::vector<EncodedChunk> with_lossless_fallback(LossyResult lossy, const EncodeJob &job) {
    if (lossy.try_lossless) {
        std::vector<EncodedChunk> exact = lossless::encode(job);
        if (payload_bytes(exact) <= payload_bytes(lossy.chunks)) {
            return exact;
        }
    }
    return std::move(lossy.chunks);
}

std::vector<EncodedChunk> encode_job(const EncodeJob &job) {
    std::vector<EncodedChunk> chunks;
    switch (choose_method(job)) {
    case Method::lossless:
        chunks = lossless::encode(job);
        break;
    case Method::uncalibrated:
    case Method::calibrated_v1:
    case Method::calibrated:
        chunks = with_lossless_fallback(lossy::encode(job), job);
        break;
    }
    return chunks;
}

// Checks the chunk's range too.
Payload read_payload(const ChunkView &chunk) { return Chain({chunk}).payloads[0]; }

} // namespace

std::vector<EncodedChunk> encode(const state::Kv &kv, const Tokens &tokens, const std::vector<ChunkView> &earlier,
                                 uint32_t begin, uint32_t end, const EncodeParams &encode_params, Pool &pool,
                                 const std::atomic<bool> *stop) {
    end = std::min<size_t>(end, segment_of(begin) + kSegmentTokens);
    if (begin >= end) {
        return {};
    }
    const size_t medium = first_medium(tokens);
    if (!encode_params.profile || medium >= std::min<size_t>(end, tokens.size())) {
        return encode_job({kv, tokens, earlier, begin, end, encode_params, pool, stop});
    }

    // The chunk of the first medium, and all later ones, do without the profile.
    const auto split = std::max<uint32_t>(begin, medium / kChunkTokens * kChunkTokens);
    const EncodeParams uncalibrated = encode_params.without_profile();
    if (split == begin) {
        return encode_job({kv, tokens, earlier, begin, end, uncalibrated, pool, stop});
    }
    std::vector<EncodedChunk> chunks = encode_job({kv, tokens, earlier, begin, split, encode_params, pool, stop});
    for (EncodedChunk &chunk : encode_job({kv, tokens, /*earlier=*/{}, split, end, uncalibrated, pool, stop})) {
        chunks.push_back(std::move(chunk));
    }
    return chunks;
}

void decode(const std::vector<ChunkView> &chunks, const Tokens &tokens, const state::Kv &out,
            const ProfileSource &profiles, Pool &pool, const SideInformation *side_information,
            const std::atomic<bool> *stop) {
    for (const ChunkView &chunk : chunks) {
        const uint64_t end = uint64_t{chunk.begin} + chunk.used;
        const bool is_context = end <= out.begin;
        const bool is_output = chunk.begin >= out.begin && end <= out.end();
        require_valid(is_context || is_output, "a chunk lies outside the positions of its state");
    }

    const DecodeJob job{tokens, out, profiles, pool, side_information, stop};
    for (const Chain &chain : Chain(chunks).independent_chains()) {
        const bool has_output = chain.chunks.back().begin >= out.begin;
        if (!has_output) {
            continue;
        }
        switch (chain.payloads[0].method) {
        case Method::lossless:
            lossless::decode(chain, job);
            break;
        case Method::uncalibrated:
        case Method::calibrated_v1:
        case Method::calibrated:
            lossy::decode(chain, job);
            break;
        }
    }
}

void check(const ChunkView &chunk, uint64_t token_bytes, const ProfileSource &profiles) {
    const Payload payload = read_payload(chunk);
    switch (payload.method) {
    case Method::lossless:
        lossless::check(chunk, payload, token_bytes);
        break;
    case Method::uncalibrated:
    case Method::calibrated_v1:
    case Method::calibrated:
        lossy::check(chunk, payload, profiles);
        break;
    }
}

Bytes shorten(const ChunkView &chunk) {
    Payload payload = read_payload(chunk);
    std::vector<Bytes> sections;
    for (const View &section : payload.sections) {
        switch (payload.method) {
        case Method::lossless:
            sections.push_back(lossless::shorten_section(chunk, section));
            break;
        case Method::uncalibrated:
        case Method::calibrated_v1:
        case Method::calibrated:
            sections.push_back(lossy::shorten_section(chunk, payload.method, section));
            break;
        }
    }
    payload.sections.assign(sections.begin(), sections.end());
    return payload.write();
}

Digest profile_of(View payload) { return Payload::read(payload).profile_id(); }

bool is_lossless(View payload) { return Payload::read(payload).method == Method::lossless; }

} // namespace kvseq::codec
