#include "codec/common/chunk.h"

namespace kvseq::codec {

Chain::Chain(std::vector<ChunkView> all) : chunks(std::move(all)) {
    for (size_t i = 0; i < chunks.size(); ++i) {
        const ChunkView &chunk = chunks[i];
        require_sound(chunk.used > 0 && chunk.used <= chunk.count &&
                          chunk.begin % kChunkTokens + uint64_t{chunk.count} <= kChunkTokens &&
                          (i == 0 || chunk.begin == chunks[i - 1].begin + chunks[i - 1].used),
                      "chunks do not follow one another");
        payloads.push_back(Payload::read(chunk.payload));
    }
}

std::vector<Chain> Chain::runs() const {
    std::vector<Chain> found;
    for (size_t i = 0; i < chunks.size(); ++i) {
        if (i == 0 || chunks[i].begin % kSegmentTokens == 0 || !payloads[i].continues(payloads[i - 1])) {
            found.emplace_back(std::vector<ChunkView>());
        }
        found.back().chunks.push_back(chunks[i]);
        found.back().payloads.push_back(payloads[i]);
    }
    return found;
}

std::vector<ChunkRange> Chain::spans() const {
    std::vector<ChunkRange> all(chunks.size());
    for (size_t i = 0; i < chunks.size(); ++i) {
        all[i] = {chunks[i].begin, chunks[i].count, chunks[i].used, payloads[i].step, payloads[i].step_scales};
    }
    return all;
}

std::vector<View> Chain::sections_at(size_t stage, size_t n_stages) const {
    std::vector<View> sections;
    for (const Payload &payload : payloads) {
        require_sound(payload.sections.size() == n_stages, "a chunk is of another shape");
        sections.push_back(payload.sections[stage]);
    }
    return sections;
}

} // namespace kvseq::codec
