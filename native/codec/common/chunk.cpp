#include "codec/common/chunk.h"

#include <algorithm>

namespace kvseq::codec {

std::vector<ChunkRange> cut_into_chunks(uint32_t begin, uint32_t end, const std::vector<uint32_t> &cuts) {
    std::vector<ChunkRange> ranges;
    uint32_t position = begin;
    while (position < end) {
        ChunkRange range;
        range.begin = position;
        range.count = std::min(end - position, kChunkTokens - position % kChunkTokens);
        if (const auto cut = std::upper_bound(cuts.begin(), cuts.end(), position); cut != cuts.end()) {
            range.count = std::min(range.count, *cut - position);
        }
        range.used = range.count;
        ranges.push_back(range);
        position += range.count;
    }
    return ranges;
}

EncodedChunk assemble_chunk(const ChunkRange &range, Payload header, const std::vector<Bytes> &sections) {
    header.sections.assign(sections.begin(), sections.end());
    return {range.begin, range.count, header.write()};
}

uint64_t payload_bytes(const std::vector<EncodedChunk> &chunks) {
    uint64_t sum = 0;
    for (const EncodedChunk &chunk : chunks) {
        sum += chunk.payload.size();
    }
    return sum;
}

bool has_reference_row(const Tokens &tokens, size_t position, const Tokens &reference_tokens, int32_t shift) {
    constexpr size_t kContextTokens = 4; // the row's own token included

    // A negative sum wraps around, and so lies past the reference's end.
    const size_t reference_position = position + shift;
    if (position >= tokens.size() || reference_position >= reference_tokens.size()) {
        return false;
    }
    if (std::min(position, reference_position) + 1 < kContextTokens) {
        return false;
    }
    const int32_t *context = &tokens[position + 1 - kContextTokens];
    return std::equal(context, context + kContextTokens, &reference_tokens[reference_position + 1 - kContextTokens]);
}

Chain::Chain(std::vector<ChunkView> consecutive) : chunks(std::move(consecutive)) {
    for (size_t i = 0; i < chunks.size(); ++i) {
        const ChunkView &chunk = chunks[i];
        const bool uses_own_rows = chunk.used > 0 && chunk.used <= chunk.count;
        const bool crosses_boundary = chunk.begin % kChunkTokens + uint64_t{chunk.count} > kChunkTokens;
        const bool follows_previous = i == 0 || chunk.begin == chunks[i - 1].used_end();
        require_valid(uses_own_rows && !crosses_boundary && follows_previous, "chunks do not follow one another");
        payloads.push_back(Payload::read(chunk.payload));
    }
}

std::vector<Chain> Chain::independent_chains() const {
    std::vector<Chain> chains;
    for (size_t i = 0; i < chunks.size(); ++i) {
        const bool starts_segment = chunks[i].begin % kSegmentTokens == 0;
        if (i == 0 || starts_segment || chunks[i].is_independent || !payloads[i].is_coded_like(payloads[i - 1])) {
            chains.emplace_back();
        }
        chains.back().chunks.push_back(chunks[i]);
        chains.back().payloads.push_back(payloads[i]);
    }
    return chains;
}

std::vector<ChunkRange> Chain::ranges() const {
    std::vector<ChunkRange> all(chunks.size());
    for (size_t i = 0; i < chunks.size(); ++i) {
        all[i].begin = chunks[i].begin;
        all[i].count = chunks[i].count;
        all[i].used = chunks[i].used;
        all[i].step = payloads[i].step;
        all[i].step_scales = payloads[i].step_scales;
    }
    return all;
}

std::vector<View> Chain::sections_at(size_t stage, size_t n_stages) const {
    std::vector<View> sections;
    for (const Payload &payload : payloads) {
        require_chunk_shape(payload.sections.size() == n_stages);
        sections.push_back(payload.sections[stage]);
    }
    return sections;
}

void require_chunk_shape(bool fits) { require_valid(fits, "a chunk was coded for a cache of another shape"); }

} // namespace kvseq::codec
